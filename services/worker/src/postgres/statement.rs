//! The built-in `postgres` handler, which runs one configured SQL statement for each message. This
//! file supplies that [`Effect`]. The parent module adds the transactions and, under exactly-once,
//! the receipts: rows that record which messages have had their effect.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use offramp_config::{Error, Param, Postgres, Queue};
use offramp_runtime::Context;
use offramp_store::Stores;
use tokio::time::timeout;
use tokio_postgres::{Statement, Transaction};

use super::error::explain;
use super::pool::begin;
use super::{ConnectionSetup, DatabaseAddress, Effect, TransactionError, params, start};
use crate::{Message, engine};

const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// The `postgres` handler with its settings checked, ready to run.
pub(crate) struct StatementHandler {
    setup: Box<ConnectionSetup>,
    effect: StatementEffect,
}

#[derive(Clone)]
struct StatementEffect {
    params: Arc<[Param]>,
    min_rows: u64,
}

impl StatementHandler {
    pub fn new(queue: &Queue, settings: &Postgres) -> Result<Self, Error> {
        let address = DatabaseAddress::new(&settings.url.expose()?, settings.ca_file.as_deref())
            .map_err(|problem| settings.url.error(problem))?;
        let statement = Some((settings.statement.clone(), settings.params.len()));
        Ok(Self {
            setup: Box::new(ConnectionSetup {
                statement,
                ..ConnectionSetup::new(queue, address, &settings.receipts_table)
            }),
            effect: StatementEffect {
                params: settings.params.as_slice().into(),
                min_rows: settings.min_rows,
            },
        })
    }

    pub async fn serve(self, cx: Context, queue: Arc<Queue>, stores: Stores) -> anyhow::Result<()> {
        let handler = start(&cx, &queue, &stores, *self.setup, self.effect)?;
        engine::run(cx, queue, stores, handler).await
    }
}

/// Connects and checks the statement, in a transaction that is rolled back. The outer error is a
/// wrong setting. The inner result is the server's name, or why the server cannot be used.
pub async fn reach_postgres(
    queue: &Queue,
    settings: &Postgres,
) -> Result<Result<String, String>, Error> {
    let StatementHandler { setup, .. } = StatementHandler::new(queue, settings)?;
    let attempt = async {
        let (mut client, _task) = setup.address.connect(CHECK_TIMEOUT).await?;
        let transaction = begin(&mut client).await.map_err(|error| explain(&error))?;
        setup.verify(&transaction).await?;
        transaction.rollback().await.map_err(|error| explain(&error))
    };
    let result = timeout(CHECK_TIMEOUT, attempt).await.unwrap_or_else(|_| Err("no answer".into()));
    let name = setup.address.to_string();
    Ok(result.map_err(|error| format!("{name}: {error}")).map(|()| name))
}

impl Effect for StatementEffect {
    // Unlike a user's function it can do nothing outside the database, so a rollback undoes it all
    // and it is safe to run a message again when another one of its transaction has failed.
    const IS_FULLY_TRANSACTIONAL: bool = true;

    async fn apply(
        &mut self,
        transaction: &Transaction<'_>,
        prepared: Option<&Statement>,
        messages: &[&Message],
        applied: &mut usize,
    ) -> Result<(), TransactionError> {
        let statement = prepared.expect("each transaction prepares the statement");
        // Send every statement before reading the first result, so that the round trips overlap.
        let (mut executions, mut rejection) = (FuturesOrdered::new(), Ok(()));
        for message in messages {
            let params = self.params.iter().zip(statement.params());
            let filled = params.map(|(param, kind)| params::fill(param, kind, message));
            match filled.collect::<Result<Vec<_>, _>>() {
                Ok(values) => executions.push_back(transaction.execute_raw(statement, values)),
                Err(error) => {
                    // Only the first failure is reported, and that may be an earlier statement's.
                    rejection = Err(TransactionError::reject(error));
                    break;
                }
            }
        }
        while let Some(rows) = executions.next().await {
            let (rows, min_rows) = (rows?, self.min_rows);
            // The row may yet be written by someone else, so this is retried and not rejected.
            if rows < min_rows {
                return Err(TransactionError::retry(format!(
                    "the statement affected {rows} rows, and min_rows is {min_rows}"
                )));
            }
            // After an error, this count tells the caller which message is to blame.
            *applied += 1;
        }
        rejection
    }
}
