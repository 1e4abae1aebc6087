//! Whether a partition may stage more.

use foldhash::HashMap;

use crate::{Labelling, Partition, Priority};

/// A partition may hold this many times what is still free in an account. One that does not drain
/// therefore never takes the last of it, and those that hold the fewest bytes go on longest.
const GREED: u64 = 8;

/// Stored bytes of one partition in one account, or a change to them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Usage {
    pub partition: Partition,
    pub level: String,
    pub parked: bool,
    pub bytes: i64,
}

/// `max_staged`, shared out among the priorities, and what each partition holds of it.
#[derive(Debug)]
pub struct Budget {
    share: u64,
    used: [u64; Priority::LIMIT],
    held: HashMap<Partition, [u64; Priority::LIMIT]>,
}

impl Budget {
    pub fn new(usage: &[Usage], labelling: &Labelling, max_staged: u64, max_parked: u64) -> Self {
        let rules = &labelling.rules;
        let pays = |account: &Priority| {
            !labelling.united
                || *account == rules.default
                || rules.topics.values().any(|mapped| mapped == account)
        };
        let share = max_staged / rules.priorities().filter(pays).count() as u64;
        let bytes = |usage: &Usage| u64::try_from(usage.bytes).unwrap_or(0);
        let parked: u64 = usage.iter().filter(|usage| usage.parked).map(bytes).sum();
        let overflow = parked.saturating_sub(max_parked);
        let mut budget = Self { share, used: [0; Priority::LIMIT], held: HashMap::default() };
        for usage in usage {
            // What does not fit in `max_parked` is charged to those who parked it.
            let charged = match usage.parked {
                true if overflow == 0 => continue,
                true => {
                    (u128::from(bytes(usage)) * u128::from(overflow) / u128::from(parked)) as u64
                }
                false => bytes(usage),
            };
            budget.spend(&usage.partition, rules.level(&usage.level), charged);
        }
        budget
    }

    /// The size at which a batch is closed, which is also how far an ingestor may overshoot.
    pub fn batch_bytes(&self) -> u64 {
        // Just under 256 KiB, so that a full batch stays within that class of Redis's allocator.
        (self.share / 32).min(252 << 10)
    }

    pub fn has_room(&self, partition: &Partition, account: Priority) -> bool {
        self.holding(partition, account) < GREED.saturating_mul(self.free(account))
    }

    /// Whether there is enough room to be worth starting a stopped reader for.
    pub fn has_ample_room(&self, partition: &Partition, account: Priority) -> bool {
        self.holding(partition, account) < (GREED / 2).saturating_mul(self.free(account))
    }

    /// Whether so little of the account is free that its partitions wait for room.
    pub fn is_full(&self, account: Priority) -> bool {
        self.free(account) <= self.share / GREED
    }

    pub fn spend(&mut self, partition: &Partition, account: Priority, bytes: u64) {
        self.used[account.index()] += bytes;
        self.held.entry(partition.clone()).or_default()[account.index()] += bytes;
    }

    /// Leaves this ingestor only its part of what is free, since the others see the same room.
    pub fn divide_among(&mut self, ingestors: u64) {
        for used in &mut self.used {
            let free = self.share.saturating_sub(*used);
            *used += free - free.div_ceil(ingestors.max(1));
        }
    }

    fn free(&self, account: Priority) -> u64 {
        self.share.saturating_sub(self.used[account.index()])
    }

    fn holding(&self, partition: &Partition, account: Priority) -> u64 {
        self.held.get(partition).map_or(0, |held| held[account.index()])
    }
}
