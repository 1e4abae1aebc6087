//! The two tables that make delivery exactly-once, and every statement on them.
//!
//! A receipt is a row that is committed together with a message's effect, so that a second delivery
//! finds it and does nothing. A partition's floor is the offset below which receipts have been
//! pruned. To redrive a dead letter is to send it back to the queue.
//!
//! A receipt's key is the message id without its timestamp: `source`, which is a hash of group,
//! topic id and partition, and `offset`. Its state is one of
//!
//! - `done`: the effect is committed;
//! - `dead`: a worker saw no effect, and none may follow unless the dead letter is redriven;
//! - `redriven`: the effect of a redriven message is committed. These are never pruned.
//!
//! A generation is a partition's life between two seeks, or re-creations of its topic.

use std::collections::{HashMap, HashSet};
use std::fmt;

use futures_util::future::try_join;
use offramp_core::{Offset, Partition};
use offramp_protocol::Confirmed;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Error, Row, Transaction};

use crate::Message;

type Params<'a> = &'a [(&'a (dyn ToSql + Sync), Type)];

/// The quoted names of the tables. Statements on them are never prepared under a name, because a
/// connection pooler could mix such names up.
pub(super) struct ReceiptTables {
    receipts: String,
    floors: String,
}

/// The primary key of a message's receipt.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct ReceiptKey {
    pub source: String,
    offset: Offset,
}

/// The offset below which a partition's messages are all finished and its receipts are pruned.
/// `generation` counts the partition's seeks and re-creations up to when the floor was set.
#[derive(Clone, Copy, Debug)]
pub(super) struct Floor {
    pub generation: i64,
    pub offset: Offset,
}

/// What the tables say about a message that is about to run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum ReceiptStatus {
    /// The message has had no effect yet, and this transaction now holds its receipt.
    Acquired,
    /// The message has already had its effect, or lies below the floor.
    Finished,
    /// The message was given up on, and may run only if it is redriven.
    Dead,
    /// A seek or a reset has moved the partition, and no worker has compared its new offset with
    /// the floor yet.
    Moved,
}

impl ReceiptKey {
    /// Derives the key from a message id. A redriven message keeps its id, and so its receipt.
    pub fn of(id: &str) -> Self {
        let mut parts = id.rsplitn(3, '_').skip(1);
        match (parts.next().and_then(|offset| offset.parse().ok()), parts.next()) {
            (Some(offset), Some(source)) => Self { source: source.to_owned(), offset },
            _ => Self { source: id.to_owned(), offset: 0 },
        }
    }

    fn read(row: &Row) -> Self {
        Self { source: row.get(0), offset: row.get(1) }
    }
}

impl ReceiptTables {
    /// Takes the name as `table` or `schema.table`, and folds it to lower case as SQL would.
    pub fn new(name: &str) -> Self {
        let name = name.to_lowercase().replace('.', "\".\"");
        Self { receipts: format!("\"{name}\""), floors: format!("\"{name}_floors\"") }
    }

    /// Creates the tables if they are missing, and finds out whether they can be read.
    pub async fn prepare(&self, transaction: &Transaction<'_>) -> Result<(), Error> {
        // Check first, because even CREATE TABLE IF NOT EXISTS needs the right to create.
        let missing = "SELECT WHERE to_regclass($1) IS NULL OR to_regclass($2) IS NULL";
        let names: Params<'_> = &[(&self.receipts, Type::TEXT), (&self.floors, Type::TEXT)];
        if !transaction.query_typed(missing, names).await?.is_empty() {
            transaction.batch_execute(&self.create_tables_sql()).await?;
        }
        try_join(self.read_floors(transaction, &[]), self.read_dead(transaction, &[], &[])).await?;
        Ok(())
    }

    async fn insert(
        &self,
        transaction: &Transaction<'_>,
        messages: &[(&Message, &ReceiptKey)],
    ) -> Result<Vec<Row>, Error> {
        // ON CONFLICT DO UPDATE locks an existing receipt, so that it cannot be pruned before
        // `read_dead` looks at it.
        let sql = format!(
            r#"INSERT INTO {} AS old (source, "offset", state)
               SELECT * FROM unnest($1, $2, $3)
               ON CONFLICT (source, "offset") DO UPDATE SET state = excluded.state
               WHERE old.state = 'dead' AND excluded.state <> 'done'
               RETURNING source, "offset""#,
            self.receipts
        );
        let sources: Vec<_> = messages.iter().map(|(_, key)| key.source.as_str()).collect();
        let offsets: Vec<_> = messages.iter().map(|(_, key)| key.offset).collect();
        let states: Vec<_> = messages.iter().map(|(message, _)| state(message)).collect();
        let params: Params<'_> = &[
            (&sources, Type::TEXT_ARRAY),
            (&offsets, Type::INT8_ARRAY),
            (&states, Type::TEXT_ARRAY),
        ];
        transaction.query_typed(&sql, params).await
    }

    async fn read_floors(
        &self,
        transaction: &Transaction<'_>,
        sources: &[&str],
    ) -> Result<Vec<Row>, Error> {
        let sql =
            format!("SELECT source, generation, floor FROM {} WHERE source = ANY($1)", self.floors);
        transaction.query_typed(&sql, &[(&sources, Type::TEXT_ARRAY)]).await
    }

    async fn read_dead(
        &self,
        transaction: &Transaction<'_>,
        sources: &[&str],
        offsets: &[Offset],
    ) -> Result<Vec<Row>, Error> {
        let sql = format!(
            r#"SELECT source, "offset" FROM {}
               WHERE source = ANY($1) AND "offset" = ANY($2) AND state = 'dead'"#,
            self.receipts
        );
        let params: Params<'_> = &[(&sources, Type::TEXT_ARRAY), (&offsets, Type::INT8_ARRAY)];
        transaction.query_typed(&sql, params).await
    }

    /// The SQL that creates the tables. It takes a lock, because two connections that create the
    /// same table at once would collide.
    fn create_tables_sql(&self) -> String {
        let Self { receipts, floors } = self;
        format!(
            r#"SELECT pg_advisory_xact_lock(hashtext('offramp tables'));
               CREATE TABLE IF NOT EXISTS {receipts} (
                 source text COLLATE "C", "offset" bigint, state text NOT NULL,
                 PRIMARY KEY (source, "offset"));
               CREATE TABLE IF NOT EXISTS {floors} (
                 source text COLLATE "C" PRIMARY KEY,
                 consumer_group text NOT NULL, topic text NOT NULL, partition integer NOT NULL,
                 generation bigint NOT NULL, floor bigint NOT NULL)"#
        )
    }
}

impl fmt::Display for ReceiptTables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} and {}", self.receipts, self.floors)
    }
}

impl ReceiptTables {
    /// Inserts the messages' receipts, and returns the status of each. The transaction may go on
    /// only if all are [`ReceiptStatus::Acquired`].
    pub async fn acquire(
        &self,
        transaction: &Transaction<'_>,
        messages: &[(&Message, &ReceiptKey)],
    ) -> Result<Vec<ReceiptStatus>, Error> {
        // Insert in sorted order, so that two workers with the same messages cannot deadlock.
        let mut sorted = messages.to_vec();
        sorted.sort_unstable_by_key(|(_, key)| *key);
        let mut sources: Vec<_> = sorted.iter().map(|(_, key)| key.source.as_str()).collect();
        let offsets: Vec<_> = sorted.iter().map(|(_, key)| key.offset).collect();
        sources.dedup();
        // The floors are read after the insert, and so with a later snapshot. If the insert found
        // no receipt because it had just been pruned, this read sees the raised floor.
        let (inserted, floors) =
            try_join(self.insert(transaction, &sorted), self.read_floors(transaction, &sources))
                .await?;
        let floor = |row: &Row| (row.get(0), Floor { generation: row.get(1), offset: row.get(2) });
        let floors: HashMap<String, Floor> = floors.iter().map(floor).collect();
        let all_inserted = inserted.len() == messages.len();
        let (mut acquired, mut dead) = (HashSet::new(), HashSet::new());
        if !all_inserted {
            acquired.extend(inserted.iter().map(ReceiptKey::read));
            let rows = self.read_dead(transaction, &sources, &offsets).await?;
            dead.extend(rows.iter().map(ReceiptKey::read));
        }
        let find = |&(message, key): &(&Message, &ReceiptKey)| match floors
            .get(&key.source)
            .filter(|_| !message.is_redriven())
        {
            Some(floor) if i64::from(message.generation()) > floor.generation => {
                ReceiptStatus::Moved
            }
            Some(floor) if key.offset < floor.offset => ReceiptStatus::Finished,
            _ if all_inserted || acquired.contains(key) => ReceiptStatus::Acquired,
            _ if dead.contains(key) => ReceiptStatus::Dead,
            _ => ReceiptStatus::Finished,
        };
        Ok(messages.iter().map(find).collect())
    }

    /// Raises a partition's floor to the commit, and prunes the receipts below it. Returns the
    /// previous floor.
    pub async fn raise_floor(
        &self,
        transaction: &Transaction<'_>,
        source: &str,
        (group, partition): (&str, &Partition),
        commit: Confirmed,
    ) -> Result<Option<Floor>, Error> {
        let (topic, generation) = (&*partition.topic, i64::from(commit.generation));
        let Self { receipts, floors } = self;
        let sql = format!(
            r#"WITH before AS (
                 SELECT generation, floor FROM {floors} WHERE source = $1
               ), raised AS (
                 INSERT INTO {floors} AS old
                   (source, consumer_group, topic, partition, generation, floor)
                 VALUES ($1, $2, $3, $4, $5, $6)
                 ON CONFLICT (source) DO UPDATE
                 SET generation = excluded.generation, floor = excluded.floor
                 WHERE old.floor < excluded.floor
                    OR old.floor = excluded.floor AND old.generation < excluded.generation
                 RETURNING floor
               ), pruned AS (
                 DELETE FROM {receipts}
                 WHERE source = $1 AND state <> 'redriven'
                   AND "offset" >= coalesce((SELECT floor FROM before), 0)
                   AND "offset" < (SELECT floor FROM raised)
               )
               SELECT generation, floor FROM before"#
        );
        let params: Params<'_> = &[
            (&source, Type::TEXT),
            (&group, Type::TEXT),
            (&topic, Type::TEXT),
            (&partition.number, Type::INT4),
            (&generation, Type::INT8),
            (&commit.position, Type::INT8),
        ];
        let before = transaction.query_typed(&sql, params).await?;
        Ok(before.first().map(|row| Floor { generation: row.get(0), offset: row.get(1) }))
    }
}

fn state(message: &Message) -> &'static str {
    match (message.is_receipt_check(), message.is_redriven()) {
        (true, _) => "dead",
        (false, true) => "redriven",
        (false, false) => "done",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_key_is_the_id_without_its_timestamp() {
        assert_eq!(ReceiptKey::of("mA_b-_7_-1"), ReceiptKey { source: "mA_b-".into(), offset: 7 });
        assert_eq!(ReceiptKey::of("foreign"), ReceiptKey { source: "foreign".into(), offset: 0 });
    }
}
