//! A model of an ingestor.

use std::collections::BTreeMap;

use offramp_core::{
    Admitted, BatchId, Budget, Cursors, Entry, Index, Labelling, Partition, PayloadId, Staged,
    Token,
};

use crate::redis::{Batch, Staging, Write};
use crate::settings::{self, MAX_PARKED, MAX_STAGED};
use crate::world::{Env, Process};

/// A pass ends once it has staged this many bytes.
const PASS_BYTES: u32 = 4_000;

pub struct Ingestor {
    labelling: Labelling,
    known: BTreeMap<Partition, (Cursors, Token)>,
    unanswered: Option<Staging>,
}

impl Ingestor {
    pub fn new(env: &Env) -> Self {
        let labelling = settings::labelling(&env.settings);
        Self { labelling, known: BTreeMap::new(), unanswered: None }
    }

    fn read(&mut self, env: &mut Env, partition: &Partition) -> Option<Staging> {
        if !self.known.contains_key(partition) || env.rng.bool() {
            let opened = env.redis.partitions.get(partition)?;
            self.known.insert(partition.clone(), (opened.cursors.clone(), opened.token));
        }
        let (before, from) = &self.known[partition];
        let mut cursors = before.clone();
        cursors.relabel(&self.labelling);
        let budget = Budget::new(&env.redis.usage(), &self.labelling, MAX_STAGED, MAX_PARKED);
        let room = |account| budget.has_room(partition, account);
        if self.labelling.rules.priorities().any(|account| !room(account)) {
            env.promises.seen.insert("a budget was full");
        }
        let readers: Vec<_> =
            cursors.readers(&partition.topic, room).into_iter().flatten().collect();
        let start = env.rng.choice(readers).expect("some cursor can always move");
        let pass = cursors.begin(&partition.topic, start, room);

        let (log, opening) = (&env.kafka[partition], cursors.opening);
        let (mut batches, mut range_ends) = (BTreeMap::new(), BTreeMap::new());
        let (mut position, mut bytes, mut unknown_priorities) = (log.end, 0, 0);
        let most = env.rng.usize(1..40);
        for (count, (&offset, record)) in log.records.range(start..).enumerate() {
            if count == most || bytes >= PASS_BYTES {
                position = offset;
                break;
            }
            let admitted = cursors.admit(&pass, offset, |rules, topic| record.label(rules, topic));
            let Some(Admitted { label, labelling, hash, range_end }) = admitted else { continue };
            let rules = &labelling.rules;
            let account =
                if labelling.united { rules.of_topic(&partition.topic) } else { label.priority };
            let batch = batches.entry((hash, account)).or_insert_with(|| Batch {
                index: Index {
                    id: PayloadId { batch: BatchId(env.rng.u64(..)), edition: 0 },
                    partition: partition.clone(),
                    opening,
                    labelling: hash,
                    levels: rules.levels.clone(),
                    account: rules.name(account).to_owned(),
                    staged_at: env.now,
                    entries: Vec::new(),
                    invalid: BTreeMap::new(),
                    traces: BTreeMap::new(),
                },
                payload: Vec::new(),
                marks: None,
                evicted: false,
            });
            let follows_finished = range_ends.insert((hash, account), range_end) != Some(range_end);
            let (slot, priority) = (batch.index.next_slot(follows_finished), label.priority);
            let (key, due) = (record.key, record.due);
            batch.index.entries.push(Entry {
                offset,
                key,
                due,
                bytes: record.bytes,
                slot,
                priority,
            });
            batch.index.invalid.extend(record.invalid.then(|| (slot, "a bad header".to_owned())));
            batch.index.traces.extend((offset % 7 == 0).then_some((slot, [7; 24])));
            batch.payload.extend(record.payload(offset));
            bytes += record.bytes;
            unknown_priorities += u64::from(label.unknown);
        }
        cursors.advance(pass, position);
        let staged = Staged {
            partition: partition.clone(),
            opening,
            standing: cursors.standing(),
            more_coming: position < log.end,
            unknown_priorities,
        };
        let (to, batches) = (Token(env.rng.u64(1..)), batches.into_values().collect());
        (cursors != *before).then_some(Staging { from: *from, to, cursors, staged, batches })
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
            self.known.remove(&staging.staged.partition);
        } else {
            self.known.insert(staging.staged.partition, (staging.cursors, staging.to));
        }
    }
}
