//! The tables that make delivery exactly-once, and every statement on them.
//!
//! A receipt's key is the message id without its timestamp: `source`, which is a hash of group,
//! topic id and partition, and `offset`. Its state is one of
//!
//! - `done`: the effect is committed;
//! - `dead`: a worker saw no effect, and none may follow unless the dead letter is redriven;
//! - `redriven`: the effect of a redriven message is committed. These are never pruned.

use std::collections::{HashMap, HashSet};
use std::fmt;

use futures_util::future::try_join;
use offramp_core::{Offset, Partition};
use offramp_protocol::Confirmed;
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Error, Row, Transaction};

use crate::Message;

type Params<'a> = &'a [(&'a (dyn ToSql + Sync), Type)];

/// The quoted names. No statement on them is prepared under a name, which a pooler could mix up.
pub(super) struct Tables {
    receipts: String,
    floors: String,
}

/// What names a message's receipt.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key {
    pub source: String,
    offset: Offset,
}

/// Below this offset a partition's receipts are pruned, and every message is finished.
#[derive(Clone, Copy, Debug)]
pub(super) struct Floor {
    pub generation: i64,
    pub offset: Offset,
}

/// What the tables say of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Finding {
    /// It has had no effect, and this transaction holds its receipt.
    Ours,
    Finished,
    Dead,
    /// Its partition was moved, and no worker has compared that with the floor yet.
    Moved,
}

impl Key {
    /// A redriven message keeps its id, and so its receipt.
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

impl Tables {
    /// The name is `table` or `schema.table`, and is folded to lower case as SQL would.
    pub fn new(name: &str) -> Self {
        let name = name.to_lowercase().replace('.', "\".\"");
        Self { receipts: format!("\"{name}\""), floors: format!("\"{name}_floors\"") }
    }

    /// Creates the tables if they are missing, and finds out whether they can be read.
    pub async fn prepare(&self, transaction: &Transaction<'_>) -> Result<(), Error> {
        // Asked first, since even IF NOT EXISTS needs the right to create.
        let missing = "SELECT WHERE to_regclass($1) IS NULL OR to_regclass($2) IS NULL";
        let names: Params<'_> = &[(&self.receipts, Type::TEXT), (&self.floors, Type::TEXT)];
        if !transaction.query_typed(missing, names).await?.is_empty() {
            transaction.batch_execute(&self.definition()).await?;
        }
        try_join(self.read_floors(transaction, &[]), self.read_dead(transaction, &[], &[])).await?;
        Ok(())
    }

    async fn insert(
        &self,
        transaction: &Transaction<'_>,
        messages: &[(&Message, &Key)],
    ) -> Result<Vec<Row>, Error> {
        // Updating locks a receipt that is there, so it cannot be pruned before `read_dead`.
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

    /// The lock is there because two sessions that create one table at once collide.
    fn definition(&self) -> String {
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

impl fmt::Display for Tables {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} and {}", self.receipts, self.floors)
    }
}

impl Tables {
    /// Inserts the messages' receipts. The transaction may go on only if all are [`Finding::Ours`].
    pub async fn take(
        &self,
        transaction: &Transaction<'_>,
        messages: &[(&Message, &Key)],
    ) -> Result<Vec<Finding>, Error> {
        // In one order everywhere, so that two workers with the same messages do not deadlock.
        let mut sorted = messages.to_vec();
        sorted.sort_unstable_by_key(|(_, key)| *key);
        let mut sources: Vec<_> = sorted.iter().map(|(_, key)| key.source.as_str()).collect();
        let offsets: Vec<_> = sorted.iter().map(|(_, key)| key.offset).collect();
        sources.dedup();
        // The floor is read by a later statement than the insert, and so with a later snapshot:
        // if the insert found no receipt because it was pruned, this sees the floor that did it.
        let (inserted, floors) =
            try_join(self.insert(transaction, &sorted), self.read_floors(transaction, &sources))
                .await?;
        let floor = |row: &Row| (row.get(0), Floor { generation: row.get(1), offset: row.get(2) });
        let floors: HashMap<String, Floor> = floors.iter().map(floor).collect();
        let all_inserted = inserted.len() == messages.len();
        let (mut ours, mut dead) = (HashSet::new(), HashSet::new());
        if !all_inserted {
            ours.extend(inserted.iter().map(Key::read));
            let rows = self.read_dead(transaction, &sources, &offsets).await?;
            dead.extend(rows.iter().map(Key::read));
        }
        let find = |&(message, key): &(&Message, &Key)| match floors
            .get(&key.source)
            .filter(|_| !message.is_redriven())
        {
            Some(floor) if i64::from(message.generation()) > floor.generation => Finding::Moved,
            Some(floor) if key.offset < floor.offset => Finding::Finished,
            _ if all_inserted || ours.contains(key) => Finding::Ours,
            _ if dead.contains(key) => Finding::Dead,
            _ => Finding::Finished,
        };
        Ok(messages.iter().map(find).collect())
    }

    /// Raises a floor to the commit and prunes what is below. Gives the floor as it was.
    pub async fn raise(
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
    match (message.is_given_up(), message.is_redriven()) {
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
        assert_eq!(Key::of("mA_b-_7_-1"), Key { source: "mA_b-".into(), offset: 7 });
        assert_eq!(Key::of("foreign"), Key { source: "foreign".into(), offset: 0 });
    }
}
