//! The limits on how much of a queue is copied from Kafka into Redis (*staged*).
//!
//! `max_staged` is split evenly into *accounts*, one for each priority, so that a backlog of low
//! priority cannot use up the room for urgent messages. *Parked* messages, which wait for a time or
//! an operator, count against `max_parked` instead, and only the excess is charged to the accounts.
//! The entries of messages that are set aside count against `max_index`.

use foldhash::HashMap;

use crate::{IndexPage, Partition, Priority, PriorityRules};

/// A partition may stage more only while it holds less than this many times the account's free
/// space. A stuck partition therefore stops before the account is full, and the partitions that
/// hold the fewest bytes are the last to stop.
const FREE_SPACE_FACTOR: u64 = 8;

/// Announcements wait in the same inbox as the workers' outcomes, so only this many bytes of them
/// may be ahead of the prioritizer.
const MAX_ANNOUNCED: u64 = 1 << 20;

/// The settings `max_staged`, `max_parked` and `max_index`, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub staged: u64,
    pub parked: u64,
    /// Zero for a queue that sets nothing aside.
    pub index: u64,
}

/// The bytes that one partition has stored in one account, or a change to that number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    pub partition: Partition,
    /// Empty for the index, which has no accounts.
    pub level: String,
    pub kind: UsageKind,
    pub bytes: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum UsageKind {
    Staged,
    Parked,
    Index,
    /// Entries that the prioritizer has yet to put in the index.
    Announced,
}

impl Usage {
    pub fn of_index(partition: &Partition, kind: UsageKind, bytes: i64) -> Self {
        Self { partition: partition.clone(), level: String::new(), kind, bytes }
    }
}

impl UsageKind {
    pub fn of_batch(is_parked: bool) -> Self {
        if is_parked { Self::Parked } else { Self::Staged }
    }

    pub fn total(self, usage: &[Usage]) -> u64 {
        let of_kind = usage.iter().filter(|usage| usage.kind == self);
        of_kind.map(|usage| u64::try_from(usage.bytes).unwrap_or(0)).sum()
    }
}

/// How much of each limit is used, and of `max_staged` by which account and partition.
#[derive(Debug)]
pub struct Budget {
    limits: Limits,
    share: u64,
    has_mixed_priorities: bool,
    used: [u64; Priority::LIMIT],
    held: HashMap<Partition, [u64; Priority::LIMIT]>,
    staged: u64,
    parked: u64,
    index: u64,
    announced: u64,
}

impl Budget {
    pub fn new(usage: &[Usage], rules: &PriorityRules, limits: Limits) -> Self {
        let has_mixed_priorities = rules.differ_within_topic() && limits.index > 0;
        // Otherwise a batch is charged to its topic's priority. Levels that no topic has would
        // never use their share, so they get none.
        let has_share = |account: &Priority| {
            has_mixed_priorities
                || *account == rules.default
                || rules.topics.values().any(|mapped| mapped == account)
        };
        let bytes = |usage: &Usage| u64::try_from(usage.bytes).unwrap_or(0);
        let mut budget = Self {
            limits,
            share: limits.staged / rules.priorities().filter(has_share).count() as u64,
            has_mixed_priorities,
            used: [0; Priority::LIMIT],
            held: HashMap::default(),
            staged: UsageKind::Staged.total(usage),
            parked: UsageKind::Parked.total(usage),
            index: UsageKind::Index.total(usage),
            announced: UsageKind::Announced.total(usage),
        };
        let mut parked = [0; Priority::LIMIT];
        for usage in usage {
            let account = rules.level(&usage.level);
            match usage.kind {
                UsageKind::Parked => parked[account.index()] += bytes(usage),
                UsageKind::Staged => budget.spend(&usage.partition, account, bytes(usage)),
                UsageKind::Index | UsageKind::Announced => {}
            }
        }
        let mut overflow = budget.distribute_overflow(&parked, limits.parked);
        for usage in usage.iter().filter(|usage| usage.kind == UsageKind::Parked) {
            let account = rules.level(&usage.level);
            // Each partition's charge is a fraction of the overflow that is still unassigned, so
            // the charges add up exactly despite rounding.
            let (overflow, parked) = (&mut overflow[account.index()], &mut parked[account.index()]);
            let charged = proportion(*overflow, bytes(usage), *parked);
            *overflow -= charged;
            *parked -= bytes(usage);
            budget.spend(&usage.partition, account, charged);
        }
        budget
    }

    /// The account of a record that has this priority, in a topic that has that one.
    #[inline]
    pub fn account(&self, of_record: Priority, of_topic: Priority) -> Priority {
        if self.has_mixed_priorities { of_record } else { of_topic }
    }

    /// The size of a full batch, which is also about how far an ingestor may exceed the budget.
    pub fn batch_bytes(&self) -> u64 {
        // Redis's allocator rounds a value up by as much as a quarter. A size just under a power of
        // two wastes almost nothing.
        let size_class = 1 << (self.share / 32).clamp(1, 256 << 10).ilog2();
        size_class - size_class / 64
    }

    /// Whether the partition may stage another batch in this account.
    pub fn has_room(&self, partition: &Partition, account: Priority) -> bool {
        self.held_by(partition, account) < FREE_SPACE_FACTOR.saturating_mul(self.free(account))
    }

    /// Whether a stopped reader should start again. This asks for twice the free space that
    /// [`Self::has_room`] does, so that a reader does not stop and start for every batch.
    pub fn has_ample_room(&self, partition: &Partition, account: Priority) -> bool {
        self.held_by(partition, account)
            < (FREE_SPACE_FACTOR / 2).saturating_mul(self.free(account))
    }

    /// Whether so little of the account is free that its partitions may have to wait for room.
    pub fn is_full(&self, account: Priority) -> bool {
        self.free(account) <= self.share / FREE_SPACE_FACTOR
    }

    /// Whether the ingestors have stopped setting records aside. The last eighth of `max_index` is
    /// left for the prioritizer, which could otherwise not make room for other partitions.
    pub fn is_index_full(&self) -> bool {
        self.index + self.announced >= self.limits.index - self.limits.index / 8
    }

    /// Whether so much is staged that the prioritizer may soon set some of it aside.
    pub fn is_half_used(&self) -> bool {
        self.used.iter().sum::<u64>() + self.parked >= self.share.min(self.limits.parked) / 2
    }

    /// Whether sweeps may be answered. Normally the prioritizer has made room for the answers. But
    /// while it is down its sweeps stay open, and each restarted ingestor would answer them again.
    pub fn may_fetch(&self) -> bool {
        self.staged < self.limits.staged + self.limits.staged / 4
    }

    /// Whether nothing more may be set aside until the prioritizer has caught up, which is soon.
    pub fn awaits_prioritizer(&self) -> bool {
        self.announced >= MAX_ANNOUNCED
    }

    /// Keeps these bytes of each account free.
    pub fn reserve(&mut self, bytes: &[u64]) {
        self.used.iter_mut().zip(bytes).for_each(|(used, bytes)| *used += bytes);
    }

    /// Records that an ingestor has set this many records aside.
    pub fn spend_on_index(&mut self, entries: u64) {
        self.announced += entries * IndexPage::ENTRY_BYTES;
    }

    /// Records that the partition has staged `bytes` more in this account.
    pub fn spend(&mut self, partition: &Partition, account: Priority, bytes: u64) {
        self.used[account.index()] += bytes;
        self.held.entry(partition.clone()).or_default()[account.index()] += bytes;
    }

    /// Reduces the free space to this ingestor's part of it. All ingestors see the same free space,
    /// and would exceed the budget together if each used all of it.
    pub fn divide_among(&mut self, ingestors: u64) {
        for used in &mut self.used {
            let free = self.share.saturating_sub(*used);
            *used += free - free.div_ceil(ingestors.max(1));
        }
    }

    pub(crate) fn share(&self) -> u64 {
        self.share
    }

    pub(crate) fn has_mixed_priorities(&self) -> bool {
        self.has_mixed_priorities
    }

    pub(crate) fn may_set_aside(&self) -> bool {
        !self.is_index_full() && !self.awaits_prioritizer()
    }

    /// The last eighth of `max_parked` is left for messages that fail.
    pub(crate) fn may_park(&self) -> bool {
        self.limits.index == 0 || self.parked < self.limits.parked - self.limits.parked / 8
    }

    /// Charges the parked bytes that exceed `max_parked` to the accounts, in proportion to what
    /// each has parked.
    ///
    /// No account is charged more than its free space. The rest goes to the other accounts with
    /// parked bytes, least urgent first. Otherwise they could keep parking while the excess was
    /// charged to an account that has already stopped.
    fn distribute_overflow(
        &self,
        parked: &[u64; Priority::LIMIT],
        max_parked: u64,
    ) -> [u64; Priority::LIMIT] {
        let total: u64 = parked.iter().sum();
        let overflow = total.saturating_sub(max_parked);
        let chargeable = |account: usize| parked[account].min(self.free(Priority(account as u8)));
        let mut charged =
            std::array::from_fn(|n| proportion(overflow, parked[n], total).min(chargeable(n)));
        let mut rest = overflow - charged.iter().sum::<u64>();
        for (account, charged) in charged.iter_mut().enumerate().rev() {
            let more = rest.min(chargeable(account) - *charged);
            *charged += more;
            rest -= more;
        }
        charged
    }

    pub(crate) fn free(&self, account: Priority) -> u64 {
        self.share.saturating_sub(self.used[account.index()])
    }

    pub(crate) fn held_by(&self, partition: &Partition, account: Priority) -> u64 {
        self.held.get(partition).map_or(0, |held| held[account.index()])
    }
}

/// `amount` × `numerator` ÷ `denominator`, rounded down and without overflow in the product.
fn proportion(amount: u64, numerator: u64, denominator: u64) -> u64 {
    (u128::from(amount) * u128::from(numerator) / u128::from(denominator.max(1))) as u64
}
