//! The promises, checked against a record of what really happened.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{
    BudgetCharge, CursorRules, Decisions, Disposition, Event, Lane, MessageRef, Offset, Order,
    Outcome, Partition, Reason, Report, RestoredOffsets, Run, RunEntry, Timestamp,
    UnfinishedOffsets,
};

use offramp_simulation::{RedisModel, Staging};

use crate::decided::Decided;
use crate::kafka::Kafka;

use crate::settings::{MAX_PARKED, MAX_STAGED};

#[derive(Default)]
pub struct Promises {
    /// All cursor rules that the queue has had, by their hash.
    pub rules_by_hash: BTreeMap<u64, CursorRules>,
    /// The records whose acknowledgement or dead letter Redis has never accepted.
    pub unfinished: BTreeMap<Partition, BTreeSet<Offset>>,
    /// An operator asked for these to be tried now.
    pub hurried: BTreeSet<(Partition, Offset)>,
    /// An operator asked for these to be given up.
    pub given_up: BTreeSet<(Partition, Offset)>,
    /// No process has ever had `order = "none"`.
    pub always_ordered: bool,
    pub at_most_once: bool,
    /// Redis has lost something, or an offset was moved, so partitions may be opened again.
    pub disturbed: bool,
    /// The latest that the clock has shown, and how far it has moved forwards in all.
    pub latest: Timestamp,
    pub elapsed_ms: u64,
    /// Which rare cases have come up.
    pub seen: BTreeSet<&'static str>,
    pub decided: Decided,
    highest_commits: BTreeMap<Partition, Offset>,
    sources: BTreeMap<MessageRef, (Partition, Life)>,
    /// What Redis has accepted, so a failover takes this back too.
    pub lives: Lives,
    largest_batch: u64,
}

/// An opening and an offset: a record runs again only in another opening.
type Life = (u64, Offset);

pub type Lives = BTreeMap<Life, StagedRecord>;

#[derive(Clone)]
pub struct StagedRecord {
    acknowledged: bool,
    /// It was staged without look-ahead, as `order` needs.
    single_cursor: bool,
    /// In terms of `elapsed_ms`.
    not_before_ms: u64,
}

impl Promises {
    pub fn source(&self, message: MessageRef) -> (&Partition, Offset) {
        let (partition, (_, offset)) = &self.sources[&message];
        (partition, *offset)
    }

    /// Whether the message was staged in the epoch that its partition is in now.
    pub fn is_current(&self, message: MessageRef, redis: &RedisModel) -> bool {
        let (partition, (epoch, _)) = &self.sources[&message];
        redis.partitions.get(partition).is_some_and(|opened| opened.cursors.epoch.0 == *epoch)
    }

    pub fn opened(&mut self, again: bool) {
        if again {
            assert!(self.disturbed, "a partition was opened again although nothing was lost");
            self.seen.insert("a partition was opened again");
        }
    }

    pub fn staged(&mut self, staging: &Staging) {
        for index in staging.batches.iter().map(|batch| &batch.index) {
            self.largest_batch = self.largest_batch.max(index.stored_bytes());
            let single_cursor = self.rules_by_hash[&index.rules_hash].single_cursor;
            for entry in &index.entries {
                let life = (index.epoch.0, entry.offset);
                let staged = StagedRecord { acknowledged: false, single_cursor, not_before_ms: 0 };
                assert!(self.lives.insert(life, staged).is_none(), "{entry:?} was staged twice");
                let message = MessageRef { batch: index.id.batch, ordinal: entry.ordinal };
                self.sources.insert(message, (index.partition.clone(), life));
            }
        }
    }

    pub fn reported(&mut self, report: &Report) {
        for message in report.done() {
            let (partition, life) = &self.sources[&message];
            self.lives.get_mut(life).expect("it was staged").acknowledged = true;
            self.unfinished.entry(partition.clone()).or_default().remove(&life.1);
            self.seen.extend(report.letters.then_some("a dead letter was written"));
        }
        for (message, outcome) in &report.others {
            if let Outcome::Retry { after: Some(wait), .. }
            | Outcome::Busy { after: Some(wait), .. } = outcome
            {
                let staged = self.lives.get_mut(&self.sources[message].1).expect("it was staged");
                staged.not_before_ms = self.elapsed_ms + wait.as_millis() as u64;
            }
        }
    }

    /// Checked when Redis hands it out: what a zombie does with an older claim is out of reach.
    pub fn claimed(&mut self, run: &Run, order: Order, kafka: &Kafka, redis: &RedisModel) {
        let records = &kafka[&run.header.partition].records;
        if run.header.alone {
            assert_eq!(run.entries.len(), 1, "a suspect has company");
            self.seen.insert("a message ran alone");
        }
        let mut chain = Vec::new();
        for entry in &run.entries {
            let message = run.message(entry);
            let (partition, life @ (epoch, offset)) = self.sources[&message].clone();
            let (staged, record) = (&self.lives[&life], &records[&offset]);
            assert!(
                !staged.acknowledged,
                "{partition}@{offset} runs again after its acknowledgement"
            );
            if run.header.lane == Lane::Dead {
                let letter = run.header.letters.iter().find(|letter| letter.message == message);
                let reason = letter.expect("a message in the dead lane has a letter").reason;
                self.seen.extend(
                    (reason == Reason::Unknown)
                        .then_some("a message that may have run became a dead letter"),
                );
                continue;
            }
            if entry.attempt == RunEntry::RECEIPT_CHECK {
                continue;
            }
            assert!(
                offset < redis.pauses.limit(&partition),
                "{partition}@{offset} runs although it is paused"
            );
            self.seen.extend(
                (!redis.pauses.is_empty()).then_some("work went on beside a paused partition"),
            );
            if self.at_most_once && !self.disturbed {
                let committed = self.highest_commits.get(&partition).copied();
                assert!(Some(offset) < committed, "{partition}@{offset} runs before its commit");
            }
            let address = (partition.clone(), offset);
            let was_hurried = self.hurried.contains(&address);
            if self.decided.check_claim((&address, entry), (was_hurried, self.latest), redis) {
                self.seen.insert("a message kept its attempts through a loss of Redis");
            }
            if !was_hurried {
                let is_due = record.due <= self.latest && staged.not_before_ms <= self.elapsed_ms;
                assert!(is_due, "{partition}@{offset} runs early");
                assert!(!record.invalid, "{partition}@{offset} runs although it is invalid");
            }
            if entry.follows {
                self.seen.insert("a chain was claimed");
            } else {
                chain.clear();
            }
            if staged.single_cursor
                && (order == Order::Partition || order != Order::None && record.key != 0)
            {
                let is_open = |earlier: &Offset| match self.lives.get(&(epoch, *earlier)) {
                    Some(staged) => !staged.acknowledged,
                    None => self.unfinished[&partition].contains(earlier),
                };
                let of_key = records
                    .range(..offset)
                    .filter(|(_, earlier)| order == Order::Partition || earlier.key == record.key);
                let open: Vec<_> = of_key.map(|(earlier, _)| *earlier).filter(is_open).collect();
                assert_eq!(open, chain, "{partition}@{offset} overtakes a message of its key");
            }
            chain.push(offset);
        }
    }

    /// Notes what is decided now, which the committer has had time to write to Kafka.
    pub fn note_decided(&mut self, redis: &RedisModel) {
        self.decided.note(redis);
        // Under other priority rules a cursor takes in the finished offsets of the others.
        if self.rules_by_hash.len() == 1 {
            let finished = self.sources.iter().filter(|(message, (_, life))| {
                self.is_current(**message, redis)
                    && self.lives.get(life).is_some_and(|of| of.acknowledged)
            });
            let finished =
                Vec::from_iter(finished.map(|(_, (partition, life))| (partition.clone(), life.1)));
            self.decided.finished.extend(finished);
        } else {
            // A message that is given up finishes with its dead letter, so the same goes for it.
            let histories = &mut self.decided.histories;
            histories.retain(|_, of| !matches!(of.disposition, Disposition::DeadLetter(_)));
        }
    }

    pub fn committed(
        &mut self,
        unfinished: &UnfinishedOffsets,
        partition: &Partition,
        kafka: &Kafka,
    ) {
        self.covers(unfinished, partition, kafka);
        self.repeats_keys_whole(unfinished, partition, kafka);
        let highest = self.highest_commits.entry(partition.clone()).or_default();
        *highest = unfinished.commit().max(*highest);
    }

    /// Whatever a commit or a partition's progress says is left includes all that is.
    pub fn covers(&self, unfinished: &UnfinishedOffsets, partition: &Partition, kafka: &Kafka) {
        for &offset in &self.unfinished[partition] {
            let is_left = self.is_left(unfinished, partition, offset, kafka);
            assert!(is_left, "{unfinished:?} passes the unfinished {partition}@{offset}");
        }
    }

    /// After a restart from this commit, no key's message runs again without its later ones.
    fn repeats_keys_whole(
        &self,
        unfinished: &UnfinishedOffsets,
        partition: &Partition,
        kafka: &Kafka,
    ) {
        let [left] = &unfinished.by_cursor[..] else { return };
        let mut first_left = BTreeMap::new();
        // Under at-most-once, what lies below the commit becomes a dead letter instead of running.
        for (&offset, record) in kafka[partition].records.range(unfinished.commit()..) {
            // An operator may give a message up ahead of its turn, and then it has no effect.
            let has_no_effect =
                record.invalid || self.given_up.contains(&(partition.clone(), offset));
            if !self.always_ordered || record.key == 0 || has_no_effect {
                continue;
            }
            if left.contains(offset) {
                first_left.entry(record.key).or_insert(offset);
            } else if let Some(earlier) = first_left.get(&record.key) {
                panic!("{partition}@{earlier} would run again, but not {offset} of the same key");
            }
        }
    }

    pub fn batch_lost(&mut self) {
        assert!(self.disturbed, "the queue restarts although no batch is lost");
        self.seen.insert("a lost batch was noticed");
    }

    pub fn decided(&mut self, decisions: &Decisions, kafka: &Kafka, redis: &RedisModel) {
        self.seen.extend(decisions.needs_lane_fronts.then_some("a window was full"));
        self.seen.extend(decisions.claim_limits.interleave_to.map(|_| "lanes were interleaved"));
        for progress in &decisions.progress {
            self.covers(&progress.unfinished, &progress.partition, kafka);
        }
        let mut announced = BTreeSet::new();
        for (_, event) in &redis.inbox {
            match event {
                Event::Staged(_, batches) => announced.extend(batches.iter().map(|of| of.id.batch)),
                Event::Recalled(_) => self.seen.extend(["a run was recalled"]),
                _ => {}
            }
        }
        let known = || redis.batches.values().filter(|of| !announced.contains(&of.index.id.batch));
        let stored = (known().count(), known().flat_map(|batch| batch.unfinished()).count());
        let summary = &redis.summary;
        assert_eq!(
            (summary.batches as usize, summary.unfinished() as usize),
            stored,
            "the summary is wrong"
        );
        self.seen.extend(decisions.copies.first().map(|_| "a batch was copied"));
    }

    /// What must hold after every write to Redis.
    pub fn check(&self, kafka: &Kafka, redis: &RedisModel) {
        self.nothing_is_lost(kafka, redis);
        self.budgets_hold(kafka, redis);
        let in_lanes = redis.lanes.runs().flat_map(Run::messages);
        let in_inbox = redis.inbox.iter().flat_map(|(_, event)| event.messages());
        let mut out = BTreeSet::new();
        for message in in_lanes.chain(redis.claimed()).chain(in_inbox) {
            assert!(out.insert(message), "{:?} is in two places", self.source(message));
        }
    }

    fn nothing_is_lost(&self, kafka: &Kafka, redis: &RedisModel) {
        for (partition, opened) in &redis.partitions {
            let current =
                redis.batches.values().filter(|of| of.index.epoch == opened.cursors.epoch);
            let stored: BTreeSet<_> =
                current.flat_map(|of| of.unfinished()).map(|entry| entry.offset).collect();
            let mut unstaged = opened.position.unstaged.clone();
            opened
                .restored
                .iter()
                .for_each(|of| RestoredOffsets::new(&of.unfinished).narrow(&mut unstaged));
            let unstaged = &unstaged;
            for &offset in self.unfinished[partition].range(..unstaged.furthest()) {
                let is_kept =
                    stored.contains(&offset) || self.is_left(unstaged, partition, offset, kafka);
                assert!(is_kept, "{partition}@{offset} is lost");
            }
        }
    }

    fn budgets_hold(&self, kafka: &Kafka, redis: &RedisModel) {
        let (mut charged, mut stored) = (BTreeMap::new(), 0);
        for batch in redis.batches.values() {
            let (index, bytes) = (&batch.index, batch.index.stored_bytes());
            let charge =
                batch.state.as_ref().map_or(BudgetCharge { parked: false, bytes }, |of| of.charge);
            assert!(charge.bytes >= bytes, "{} is charged less than it takes", index.id);
            assert_eq!(index.payload_bytes(), batch.payload.len() as u64);
            let account = (index.partition.clone(), index.account.clone(), charge.parked);
            *charged.entry(account).or_default() += charge.bytes as i64;
            stored += bytes;
        }
        assert_eq!(redis.usage, charged, "usage is not what is stored");
        // Each account may be overshot by a batch of each partition. Other rules have other
        // accounts, which may fill before the old ones have drained.
        let allowance = |cursor_rules: &CursorRules| {
            MAX_STAGED + (cursor_rules.rules.levels.len() * kafka.len()) as u64 * self.largest_batch
        };
        let limit = MAX_PARKED + self.rules_by_hash.values().map(allowance).sum::<u64>();
        assert!(stored <= limit, "{stored} bytes are stored, and the budgets allow {limit}");
    }

    fn is_left(
        &self,
        unfinished: &UnfinishedOffsets,
        partition: &Partition,
        offset: Offset,
        kafka: &Kafka,
    ) -> bool {
        if let [all] = &unfinished.by_cursor[..] {
            return all.contains(offset);
        }
        let rules = &self.rules_by_hash[&unfinished.rules_hash].rules;
        let label =
            kafka[partition].records[&offset].label(rules, rules.of_topic(&partition.topic));
        unfinished.by_cursor[label.priority.index()].contains(offset)
    }
}
