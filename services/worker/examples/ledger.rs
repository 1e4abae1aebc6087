//! Exactly-once: each payment is booked in the transaction that holds its receipt.
//!
//! `DATABASE_URL=postgres://… cargo run --example ledger [QUEUE]`, with a table
//! `accounts (id bigint, balance bigint)`, and produce `{"account": 1, "amount": 250}`.

use offramp_worker::tokio_postgres::Transaction;
use offramp_worker::{Config, Failure, Json, Worker};
use serde::Deserialize;

#[derive(Deserialize)]
struct Payment {
    account: i64,
    amount: i64,
}

async fn credit(tx: &Transaction<'_>, payment: Payment) -> Result<(), Failure> {
    let sql = "UPDATE accounts SET balance = balance + $2 WHERE id = $1 RETURNING balance";
    match tx.query_opt(sql, &[&payment.account, &payment.amount]).await? {
        None => Err(Failure::reject(format!("there is no account {}", payment.account))),
        // Returning an error rolls the update back.
        Some(row) if row.get::<_, i64>(0) < 0 => Err(Failure::reject("it would be overdrawn")),
        Some(_) => Ok(()),
    }
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    tracing_subscriber::fmt().with_ansi(false).with_writer(std::io::stderr).init();
    let queue = std::env::args().nth(1).unwrap_or("ledger".into());
    Worker::new(&Config::load()?, &queue)?
        .postgres(&std::env::var("DATABASE_URL")?)
        .run(
            async |Json(payment): Json<Payment>, tx: &Transaction<'_>| credit(tx, payment).await,
            tokio::signal::ctrl_c(),
        )
        .await?;
    Ok(())
}
