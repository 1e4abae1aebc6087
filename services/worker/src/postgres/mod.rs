//! Running messages in PostgreSQL transactions, with receipts under exactly-once.
//!
//! An [`Effect`] is what a message does there: the configured statement, or the user's function.
//! `transactions` lets many messages share a transaction, `receipts` stops repeats, and `floors`
//! prunes the receipts behind Kafka's commit.

mod address;
mod fault;
mod floors;
mod function;
mod hosts;
mod params;
mod pool;
mod receipts;
mod statement;
mod transactions;

use std::sync::Arc;

use offramp_config::{Error, Queue};
use offramp_core::Delivery;
use offramp_runtime::Context;
use offramp_store::Stores;
use tokio_postgres::{Statement, Transaction};

use self::address::Address;
use self::fault::Fault;
use self::floors::Floors;
pub use self::function::{Postgres, TransactionHandler};
use self::pool::{Pool, Setup};
pub(crate) use self::statement::Sql;
pub use self::statement::reach_postgres;
use self::transactions::{Shared, Transactions};
use crate::Message;

/// What messages do in a transaction.
pub(crate) trait Effect: Clone + Send + 'static {
    /// Whether all that it does is undone with the transaction.
    const IS_ALL_SQL: bool;

    /// Applies the messages in their order, counting in `applied` those that have succeeded. A
    /// fault is that of the next one.
    fn apply(
        &mut self,
        transaction: &Transaction<'_>,
        prepared: Option<&Statement>,
        messages: &[&Message],
        applied: &mut usize,
    ) -> impl Future<Output = Result<(), Fault>> + Send;
}

/// Gives what makes each slot's handler. The floors are kept for as long as one of those lives.
fn start<E: Effect>(
    cx: &Context,
    queue: &Arc<Queue>,
    stores: &Stores,
    setup: Setup,
    effect: E,
) -> Result<impl FnMut() -> Transactions<E> + use<E>, Error> {
    let pool = Arc::new(Pool::new(cx, queue, setup));
    let floors = match queue.delivery {
        Delivery::ExactlyOnce => Some(Floors::new(stores, queue.clone(), pool.clone())?.spawn()),
        _ => None,
    };
    let shared = Arc::new(Shared::new(queue, pool, floors));
    Ok(move || Transactions::new(shared.clone(), effect.clone()))
}
