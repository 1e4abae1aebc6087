//! A model of an ingestor.

use std::collections::BTreeMap;

use offramp_core::{
    Admitted, BatchId, BatchIndex, Budget, CursorRules, Cursors, IndexEntry, IngestPosition,
    Invalid, Offset, Partition, PayloadId, Token,
};

use offramp_simulation::{Staging, StoredBatch, Write};

use crate::settings::{self, MAX_PARKED, MAX_STAGED};
use crate::world::{Env, Process};

/// A pass ends once it has staged this many bytes.
const PASS_BYTES: u32 = 4_000;

pub struct Ingestor {
    cursor_rules: CursorRules,
    known: BTreeMap<Partition, (Cursors, Token)>,
    /// The offset from which each partition was paused when its token was read.
    limits: BTreeMap<Partition, Offset>,
    unanswered: Option<Staging>,
}

impl Ingestor {
    pub fn new(env: &Env) -> Self {
        let cursor_rules = settings::cursor_rules(&env.settings);
        Self { cursor_rules, known: BTreeMap::new(), limits: BTreeMap::new(), unanswered: None }
    }

    fn read(&mut self, env: &mut Env, partition: &Partition) -> Option<Staging> {
        if !self.known.contains_key(partition) || env.rng.bool() {
            self.known.insert(partition.clone(), env.redis.cursors(partition)?);
            self.limits.insert(partition.clone(), env.redis.pauses.limit(partition));
        }
        let (before, from) = &self.known[partition];
        let mut cursors = before.clone();
        cursors.relabel(&self.cursor_rules);
        let budget = Budget::new(&env.redis.usage(), &self.cursor_rules, MAX_STAGED, MAX_PARKED);
        let room = |account| budget.has_room(partition, account);
        if self.cursor_rules.rules.priorities().any(|account| !room(account)) {
            env.promises.seen.insert("a budget was full");
        }
        let readers: Vec<_> =
            cursors.readers(&partition.topic, room).into_iter().flatten().collect();
        let start = env.rng.choice(readers).expect("some cursor can always move");
        let pass = cursors.begin(&partition.topic, start, room);

        let (log, epoch) = (&env.kafka[partition], cursors.epoch);
        let (mut batches, mut range_ends) = (BTreeMap::new(), BTreeMap::new());
        let (mut position, mut bytes, mut unknown_priorities) = (log.end, 0, 0);
        let most = env.rng.usize(1..40);
        for (count, (&offset, record)) in log.records.range(start..).enumerate() {
            if count == most || offset >= self.limits[partition] || bytes >= PASS_BYTES {
                position = offset;
                break;
            }
            let admitted = cursors.admit(&pass, offset, |rules, topic| record.label(rules, topic));
            let Some(Admitted { label, cursor_rules, hash, range_end }) = admitted else {
                continue;
            };
            let rules = &cursor_rules.rules;
            let account = if cursor_rules.single_cursor {
                rules.of_topic(&partition.topic)
            } else {
                label.priority
            };
            let batch = batches.entry((hash, account)).or_insert_with(|| StoredBatch {
                index: BatchIndex {
                    id: PayloadId { batch: BatchId(env.rng.u64(..)), revision: 0 },
                    partition: partition.clone(),
                    epoch,
                    rules_hash: hash,
                    levels: rules.levels.clone(),
                    account: rules.name(account).to_owned(),
                    staged_at: env.now,
                    entries: Vec::new(),
                    invalid: BTreeMap::new(),
                    traces: BTreeMap::new(),
                },
                payload: Vec::new(),
                state: None,
                evicted: false,
            });
            let follows_finished = range_ends.insert((hash, account), range_end) != Some(range_end);
            let (ordinal, priority) = (batch.index.next_ordinal(follows_finished), label.priority);
            let (key, due) = (record.key, record.due);
            batch.index.entries.push(IndexEntry {
                offset,
                key,
                due,
                bytes: record.bytes,
                ordinal,
                priority,
            });
            batch
                .index
                .invalid
                .extend(record.invalid.then(|| (ordinal, Invalid::Header { error: "bad".into() })));
            batch.index.traces.extend((offset % 7 == 0).then_some((ordinal, [7; 24])));
            batch.payload.extend(record.payload(offset));
            bytes += record.bytes;
            unknown_priorities += u64::from(label.unknown);
        }
        cursors.advance(pass, position);
        let staged = IngestPosition {
            partition: partition.clone(),
            epoch,
            unstaged: cursors.unstaged(),
            more_coming: position < log.end,
            unknown_priorities,
        };
        let (to, batches) = (Token(env.rng.u64(1..)), batches.into_values().collect());
        (cursors != *before).then_some(Staging {
            from: *from,
            to,
            cursors,
            position: staged,
            batches,
        })
    }
}

impl Process for Ingestor {
    /// Any ingestor may try any partition, as around a rebalance: only the token keeps them apart.
    fn step(&mut self, env: &mut Env) {
        let Some(staging) = self.unanswered.take() else {
            let partition = env.any_partition();
            self.unanswered = self.read(env, &partition);
            return;
        };
        let write = env.redis.stage(staging.clone());
        if write == Write::Applied {
            env.promises.staged(&staging);
        }
        if env.loses_reply() {
            self.unanswered = Some(staging);
        } else if write == Write::Refused {
            self.known.remove(&staging.position.partition);
        } else {
            self.known.insert(staging.position.partition, (staging.cursors, staging.to));
        }
    }
}
