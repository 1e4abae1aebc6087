//! The worker's connections: at most `concurrency`, and only as many as are needed at once.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use offramp_config::{Queue, format_duration};
use offramp_runtime::{Context, Dependency};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;
use tokio_postgres::{Client, IsolationLevel, Statement, Transaction};
use tokio_util::task::AbortOnDropHandle;

use super::address::Address;
use super::fault::explain;
use super::receipts::{Receipts, Tables};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const CANCEL_TIMEOUT: Duration = Duration::from_secs(1);

/// What a connection needs before its first message.
pub(super) struct Setup {
    pub address: Address,
    /// Under exactly-once.
    pub tables: Option<Tables>,
    /// The configured statement, and how many `params` it is given.
    pub statement: Option<(String, usize)>,
}

pub(super) struct Pool {
    setup: Setup,
    connect_timeout: Duration,
    lease: Duration,
    idle: Mutex<Vec<Connection>>,
    permits: Arc<Semaphore>,
    pub health: Dependency,
}

pub(super) struct Connection {
    pub client: Client,
    pub prepared: Prepared,
    /// The `SET LOCAL`s that each transaction starts with.
    pub settings: String,
    _task: AbortOnDropHandle<()>,
}

pub(super) struct Prepared {
    pub statement: Option<Statement>,
    pub receipts: Option<Receipts>,
}

/// A connection that is closed unless it is given back.
pub(super) struct Loan {
    pub connection: Connection,
    _permit: OwnedSemaphorePermit,
}

impl Pool {
    pub fn new(cx: &Context, queue: &Queue, setup: Setup) -> Self {
        Self {
            health: cx.health.watch(setup.address.to_string()),
            setup,
            // Sooner than the call's time-out, which would spend the messages' attempts.
            connect_timeout: CONNECT_TIMEOUT.min(queue.timeout / 2),
            lease: queue.lease,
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

    /// Closes a connection that may be in the middle of a statement.
    pub async fn interrupt(&self, loan: Loan) {
        let _ = timeout(CANCEL_TIMEOUT, self.setup.address.cancel(&loan.connection.client)).await;
    }

    async fn connect(&self) -> Result<Connection, String> {
        let (mut client, task) = self.setup.address.connect().await?;
        // A frozen worker's locks must be gone before its messages are handed to another.
        let idle_millis = (self.lease.as_millis() * 2 / 3).min(i32::MAX as u128);
        let mut settings = format!("SET LOCAL idle_in_transaction_session_timeout = {idle_millis}");
        let transaction = begin(&mut client).await.map_err(|error| explain(&error))?;
        transaction.batch_execute(&settings).await.map_err(|error| explain(&error))?;
        let prepared = self.setup.prepare(&transaction).await?;
        let show = transaction.query_one("SHOW synchronous_commit", &[]).await;
        // A commit that a crash can undo would be a message that is acknowledged and lost.
        if show.map_err(|error| explain(&error))?.get::<_, &str>(0) == "off" {
            settings.push_str("; SET LOCAL synchronous_commit = on");
        }
        transaction.commit().await.map_err(|error| explain(&error))?;
        Ok(Connection { client, prepared, settings, _task: task })
    }

    fn idle(&self) -> MutexGuard<'_, Vec<Connection>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Setup {
    /// Creates the tables of receipts if they are missing, and prepares every statement.
    pub async fn prepare(&self, transaction: &Transaction<'_>) -> Result<Prepared, String> {
        let mut prepared = Prepared { statement: None, receipts: None };
        if let Some((sql, params)) = &self.statement {
            let statement = transaction.prepare(sql).await.map_err(|error| {
                format!("the handler's statement is refused: {}", explain(&error))
            })?;
            let wanted = statement.params().len();
            if wanted != *params {
                return Err(format!(
                    "the handler's statement takes {wanted} parameters and params has {params}; \
                     give one for each $N"
                ));
            }
            prepared.statement = Some(statement);
        }
        if let Some(tables) = &self.tables {
            prepared.receipts = Some(tables.prepare(transaction).await.map_err(|error| {
                format!(
                    "cannot keep receipts in {tables}: {}; let this role create them, or create \
                     them and grant it SELECT, INSERT, UPDATE and DELETE",
                    explain(&error)
                )
            })?);
        }
        Ok(prepared)
    }
}

/// At this level each statement sees what was committed before it, which the floor relies on.
pub(super) async fn begin(client: &mut Client) -> Result<Transaction<'_>, tokio_postgres::Error> {
    client.build_transaction().isolation_level(IsolationLevel::ReadCommitted).start().await
}
