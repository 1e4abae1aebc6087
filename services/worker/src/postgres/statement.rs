//! `type = "postgres"`: one statement for each message.

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesOrdered;
use offramp_config::{Error, Param, Postgres, Queue};
use offramp_runtime::Context;
use offramp_store::Stores;
use tokio::time::timeout;
use tokio_postgres::{Statement, Transaction};

use super::fault::explain;
use super::pool::begin;
use super::{Address, Effect, Fault, Setup, params, start};
use crate::{Message, engine};

const CHECK_TIMEOUT: Duration = Duration::from_secs(10);

/// The handler, with its settings checked.
pub(crate) struct Sql {
    setup: Box<Setup>,
    effect: Execute,
}

#[derive(Clone)]
struct Execute {
    params: Arc<[Param]>,
    min_rows: u64,
}

impl Sql {
    pub fn new(queue: &Queue, settings: &Postgres) -> Result<Self, Error> {
        let address = Address::new(&settings.url.expose()?, settings.ca_file.as_deref())
            .map_err(|problem| settings.url.error(problem))?;
        let statement = Some((settings.statement.clone(), settings.params.len()));
        Ok(Self {
            setup: Box::new(Setup {
                statement,
                ..Setup::new(queue, address, &settings.receipts_table)
            }),
            effect: Execute {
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

/// Connects and tries the statement, in a transaction that is rolled back. The outer error
/// is a wrong setting; within are the server's name, or why it will not do.
pub async fn reach_postgres(
    queue: &Queue,
    settings: &Postgres,
) -> Result<Result<String, String>, Error> {
    let Sql { setup, .. } = Sql::new(queue, settings)?;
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

impl Effect for Execute {
    const IS_ALL_SQL: bool = true;

    async fn apply(
        &mut self,
        transaction: &Transaction<'_>,
        prepared: Option<&Statement>,
        messages: &[&Message],
        applied: &mut usize,
    ) -> Result<(), Fault> {
        let statement = prepared.expect("each transaction prepares the statement");
        // All are sent before the first answer is read, so the round trips overlap.
        let (mut answers, mut refusal) = (FuturesOrdered::new(), Ok(()));
        for message in messages {
            let params = self.params.iter().zip(statement.params());
            let filled = params.map(|(param, kind)| params::fill(param, kind, message));
            match filled.collect::<Result<Vec<_>, _>>() {
                Ok(values) => answers.push_back(transaction.execute_raw(statement, values)),
                Err(error) => {
                    refusal = Err(Fault::reject(error));
                    break;
                }
            }
        }
        while let Some(rows) = answers.next().await {
            let (rows, min_rows) = (rows?, self.min_rows);
            if rows < min_rows {
                return Err(Fault::retry(format!(
                    "the statement affected {rows} rows, and min_rows is {min_rows}"
                )));
            }
            *applied += 1;
        }
        refusal
    }
}
