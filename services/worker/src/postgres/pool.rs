//! The worker's connections: at most `concurrency`, and only as many as are needed at once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use offramp_config::{Queue, format_duration};
use offramp_core::Delivery;
use offramp_runtime::{Context, Dependency};
use offramp_store::new_token;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_postgres::{Client, IsolationLevel, Statement, Transaction};
use tokio_util::task::AbortOnDropHandle;

use super::address::Address;
use super::fault::{explain, is_name_taken};
use super::receipts::Tables;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);

/// A commit that a crash can undo would be a message that is acknowledged and lost. Any other level
/// is set to itself, since a reload could otherwise turn it off in the middle of the transaction.
const DURABLE: &str = "SELECT set_config('synchronous_commit', \
    coalesce(nullif(current_setting('synchronous_commit'), 'off'), 'on'), true)";

/// What a connection needs before its first message.
pub(super) struct Setup {
    pub address: Address,
    /// Under exactly-once.
    pub tables: Option<Tables>,
    /// The configured statement, and how many `params` it is given.
    pub statement: Option<(String, usize)>,
}

pub(super) struct Pool {
    pub setup: Setup,
    connect_timeout: Duration,
    idle: Mutex<Vec<Connection>>,
    permits: Arc<Semaphore>,
    pub health: Dependency,
    /// What each transaction starts with. It lasts no longer, which suits a pooler.
    pub settings: String,
}

pub(super) struct Connection {
    pub client: Client,
    /// A `COMMIT` is sent and not answered.
    pub is_committing: bool,
    _task: AbortOnDropHandle<()>,
}

/// A connection that is closed unless it is given back.
pub(super) struct Loan {
    pub connection: Connection,
    _permit: OwnedSemaphorePermit,
}

impl Pool {
    pub fn new(cx: &Context, queue: &Queue, setup: Setup) -> Self {
        // A frozen worker's locks must be gone before its messages are handed to another.
        let idle_millis = (queue.lease.as_millis() * 2 / 3).min(i32::MAX as u128);
        Self {
            settings: format!(
                "SET LOCAL idle_in_transaction_session_timeout = {idle_millis}; {DURABLE}"
            ),
            health: cx.health.watch(setup.address.to_string()),
            setup,
            // Sooner than the call's time-out, which would spend the messages' attempts.
            connect_timeout: CONNECT_TIMEOUT.min(queue.timeout / 2),
            idle: Mutex::default(),
            permits: Arc::new(Semaphore::new(queue.concurrency)),
        }
    }

    pub async fn borrow(&self) -> Result<Loan, String> {
        let permit = self.permits.clone().acquire_owned().await.expect("it is never closed");
        let open = std::iter::from_fn(|| self.idle().pop()).find(|idle| !idle.client.is_closed());
        let connection = match open {
            Some(connection) => connection,
            None => timeout(self.connect_timeout, self.connect())
                .await
                .unwrap_or_else(|_| {
                    Err(format!("no answer within {}", format_duration(self.connect_timeout)))
                })
                .inspect(|_| self.health.ok())
                .inspect_err(|error| self.health.failed(error))
                .map_err(|error| format!("{}: {error}", self.setup.address))?,
        };
        Ok(Loan { connection, _permit: permit })
    }

    pub fn give_back(&self, loan: Loan) {
        self.idle().push(loan.connection);
    }

    /// Closes an outdated connection, and the idle ones, which would each fail in the same way.
    pub fn start_over(&self, loan: Loan) {
        self.idle().clear();
        drop(loan);
    }

    /// Closes a connection that may be in the middle of a statement.
    pub async fn interrupt(&self, loan: Loan) {
        // Cancelling a commit ends its wait for a synchronous standby and undoes nothing, so the
        // next attempt would trust a receipt that a failover can lose. Left alone, the commit keeps
        // the receipt locked until the standby has it.
        if loan.connection.is_committing {
            return;
        }
        let _ = timeout(CANCEL_TIMEOUT, self.setup.address.cancel(&loan.connection.client)).await;
    }

    async fn connect(&self) -> Result<Connection, String> {
        let (mut client, task) = self.setup.address.connect(self.connect_timeout).await?;
        let transaction = begin(&mut client).await.map_err(|error| explain(&error))?;
        transaction.batch_execute(&self.settings).await.map_err(|error| explain(&error))?;
        self.setup.verify(&transaction).await?;
        transaction.commit().await.map_err(|error| explain(&error))?;
        Ok(Connection { client, is_committing: false, _task: task })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Setup {
    pub fn new(queue: &Queue, address: Address, receipts_table: &str) -> Self {
        let tables = (queue.delivery == Delivery::ExactlyOnce).then(|| Tables::new(receipts_table));
        Self { address, tables, statement: None }
    }

    /// Tries the statement, and creates the tables of receipts if they are missing.
    pub async fn verify(&self, transaction: &Transaction<'_>) -> Result<(), String> {
        if let Some((_, params)) = self.statement {
            let wanted = self.parameter_count(transaction).await.map_err(|error| {
                format!("the handler's statement is refused: {}", explain(&error))
            })?;
            if wanted != params {
                return Err(format!(
                    "the handler's statement takes {wanted} parameters and params has {params}; \
                     give one for each $N"
                ));
            }
        }
        let Some(tables) = &self.tables else { return Ok(()) };
        tables.prepare(transaction).await.map_err(|error| {
            format!(
                "cannot keep receipts in {tables}: {}; let this role create them, or create \
                 them and grant it SELECT, INSERT, UPDATE and DELETE",
                explain(&error)
            )
        })
    }

    /// Prepares the configured statement for this transaction alone; drop it before the commit.
    ///
    /// Behind a pooler the next transaction may get another server connection, where the same name
    /// is another program's statement. This also keeps its parameters' types those of the columns.
    pub async fn prepare_statement(
        &self,
        transaction: &Transaction<'_>,
    ) -> Result<Option<Statement>, tokio_postgres::Error> {
        let Some((sql, _)) = &self.statement else { return Ok(None) };
        // A pooler that tracks statements would answer a text that it knows with the old types.
        transaction.prepare(&format!("{sql}\n-- {}", new_token())).await.map(Some)
    }

    async fn parameter_count(
        &self,
        transaction: &Transaction<'_>,
    ) -> Result<usize, tokio_postgres::Error> {
        transaction.batch_execute("SAVEPOINT preparing").await?;
        loop {
            match self.prepare_statement(transaction).await {
                Err(error) if is_name_taken(&error) => {
                    transaction.batch_execute("ROLLBACK TO preparing").await?;
                }
                prepared => return Ok(prepared?.map_or(0, |statement| statement.params().len())),
            }
        }
    }
}

/// At this level each statement sees what was committed before it, which the floor relies on.
pub(super) async fn begin(client: &mut Client) -> Result<Transaction<'_>, tokio_postgres::Error> {
    client.build_transaction().isolation_level(IsolationLevel::ReadCommitted).start().await
}
