//! The limits on how much of a queue is copied from Kafka into Redis (*staged*).
//!
//! `max_staged` is split evenly into *accounts*, one for each priority, so that a backlog of low
//! priority cannot use up the room for urgent messages. *Parked* messages, which wait for a time or
//! an operator, count against `max_parked` instead, and only the excess is charged to the accounts.
//! An ingestor builds a [`Budget`] from the usage in Redis and asks it before staging.

use foldhash::HashMap;

use crate::{CursorRules, Partition, Priority};

/// A partition may stage more only while it holds less than this many times the account's free
/// space. A stuck partition therefore stops before the account is full, and the partitions that
/// hold the fewest bytes are the last to stop.
const FREE_SPACE_FACTOR: u64 = 8;

/// The bytes that one partition has stored in one account, or a change to that number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    pub partition: Partition,
    pub level: String,
    pub parked: bool,
    pub bytes: i64,
}

/// How much of its share of `max_staged` each account uses, in total and for each partition.
#[derive(Debug)]
pub struct Budget {
    share: u64,
    used: [u64; Priority::LIMIT],
    held: HashMap<Partition, [u64; Priority::LIMIT]>,
}

impl Budget {
    pub fn new(
        usage: &[Usage],
        cursor_rules: &CursorRules,
        max_staged: u64,
        max_parked: u64,
    ) -> Self {
        let rules = &cursor_rules.rules;
        // With a single cursor, a batch is charged to its topic's priority. Levels that no topic
        // has would never use their share, so they get none.
        let has_share = |account: &Priority| {
            !cursor_rules.single_cursor
                || *account == rules.default
                || rules.topics.values().any(|mapped| mapped == account)
        };
        let share = max_staged / rules.priorities().filter(has_share).count() as u64;
        let bytes = |usage: &Usage| u64::try_from(usage.bytes).unwrap_or(0);
        let mut budget = Self { share, used: [0; Priority::LIMIT], held: HashMap::default() };
        let mut parked = [0; Priority::LIMIT];
        for usage in usage {
            match usage.parked {
                true => parked[rules.level(&usage.level).index()] += bytes(usage),
                false => budget.spend(&usage.partition, rules.level(&usage.level), bytes(usage)),
            }
        }
        let mut overflow = budget.distribute_overflow(&parked, max_parked);
        for usage in usage.iter().filter(|usage| usage.parked) {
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

    fn free(&self, account: Priority) -> u64 {
        self.share.saturating_sub(self.used[account.index()])
    }

    fn held_by(&self, partition: &Partition, account: Priority) -> u64 {
        self.held.get(partition).map_or(0, |held| held[account.index()])
    }
}

/// `amount` × `numerator` ÷ `denominator`, rounded down and without overflow in the product.
fn proportion(amount: u64, numerator: u64, denominator: u64) -> u64 {
    (u128::from(amount) * u128::from(numerator) / u128::from(denominator.max(1))) as u64
}
