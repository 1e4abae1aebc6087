//! Accounts in PostgreSQL, which messages pay into.

use serde_json::{Value, json};

use crate::{Postgres, Record};

/// The table `accounts`, whose ids count from 0.
pub struct Ledger {
    pub db: Postgres,
    accounts: u64,
}

impl Ledger {
    pub const STATEMENT: &str = "UPDATE accounts SET balance = balance + $2 WHERE id = $1";

    pub fn new(db: Postgres, accounts: u64) -> Self {
        db.query(&format!(
            "CREATE TABLE accounts (id bigint PRIMARY KEY, balance bigint NOT NULL DEFAULT 0)
               WITH (fillfactor = 50);
             INSERT INTO accounts SELECT generate_series(0, {accounts} - 1);
             ANALYZE accounts"
        ));
        Self { db, accounts }
    }

    /// The `handler` table that books a [`payment`](Self::payment).
    pub fn handler(&self) -> Value {
        json!({
            "type": "postgres", "url": self.db.url(), "statement": Self::STATEMENT,
            "params": ["key", "/amount"], "min_rows": 1,
        })
    }

    /// Its account and amount. Both are scattered, so that a loss and a repeat do not cancel out.
    pub fn terms(&self, number: u64) -> (u64, i64) {
        let mut random = fastrand::Rng::with_seed(number);
        (random.u64(..self.accounts), random.i64(1..1 << 30))
    }

    pub fn payment(&self, number: u64) -> Record {
        let (account, amount) = self.terms(number);
        Record::new(format!(r#"{{"account":{account},"amount":{amount},"number":{number}}}"#))
            .key(account.to_string())
    }

    /// How many accounts differ from what these payments, each booked once, add up to.
    pub fn wrong_balances(&self, numbers: impl IntoIterator<Item = u64>) -> usize {
        let mut expected = vec![0; self.accounts as usize];
        for (account, amount) in numbers.into_iter().map(|number| self.terms(number)) {
            expected[account as usize] += amount;
        }
        let rows = self.db.query("SELECT balance FROM accounts ORDER BY id");
        assert_eq!(rows.len(), expected.len(), "accounts");
        rows.iter().zip(expected).filter(|(row, sum)| row[0] != Some(sum.to_string())).count()
    }

    #[track_caller]
    pub fn assert_booked_once(&self, numbers: impl IntoIterator<Item = u64>) {
        assert_eq!(self.wrong_balances(numbers), 0, "accounts with a wrong balance");
    }
}
