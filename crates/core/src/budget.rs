//! Whether a partition may stage more.

use foldhash::HashMap;

use crate::{CursorRules, Partition, Priority};

/// A partition may hold this many times what is still free in an account. One that does not drain
/// therefore never takes the last of it, and those that hold the fewest bytes go on longest.
const FREE_SPACE_FACTOR: u64 = 8;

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
    pub fn new(
        usage: &[Usage],
        cursor_rules: &CursorRules,
        max_staged: u64,
        max_parked: u64,
    ) -> Self {
        let rules = &cursor_rules.rules;
        let pays = |account: &Priority| {
            !cursor_rules.single_cursor
                || *account == rules.default
                || rules.topics.values().any(|mapped| mapped == account)
        };
        let share = max_staged / rules.priorities().filter(pays).count() as u64;
        let bytes = |usage: &Usage| u64::try_from(usage.bytes).unwrap_or(0);
        let mut budget = Self { share, used: [0; Priority::LIMIT], held: HashMap::default() };
        let mut parked = [0; Priority::LIMIT];
        for usage in usage {
            match usage.parked {
                true => parked[rules.level(&usage.level).index()] += bytes(usage),
                false => budget.spend(&usage.partition, rules.level(&usage.level), bytes(usage)),
            }
        }
        let mut overflow = budget.share_out_overflow(&parked, max_parked);
        for usage in usage.iter().filter(|usage| usage.parked) {
            let account = rules.level(&usage.level);
            // Taken from what remains, so that rounding loses nothing.
            let (overflow, parked) = (&mut overflow[account.index()], &mut parked[account.index()]);
            let charged = part(*overflow, bytes(usage), *parked);
            *overflow -= charged;
            *parked -= bytes(usage);
            budget.spend(&usage.partition, account, charged);
        }
        budget
    }

    /// The size of a full batch, which is also about how far an ingestor may overshoot.
    pub fn batch_bytes(&self) -> u64 {
        // Redis rounds a value up by as much as a quarter, but not one just under a power of two.
        let class = 1 << (self.share / 32).clamp(1, 256 << 10).ilog2();
        class - class / 64
    }

    pub fn has_room(&self, partition: &Partition, account: Priority) -> bool {
        self.holding(partition, account) < FREE_SPACE_FACTOR.saturating_mul(self.free(account))
    }

    /// Whether there is enough room to be worth starting a stopped reader for.
    pub fn has_ample_room(&self, partition: &Partition, account: Priority) -> bool {
        self.holding(partition, account)
            < (FREE_SPACE_FACTOR / 2).saturating_mul(self.free(account))
    }

    /// Whether so little of the account is free that its partitions wait for room.
    pub fn is_full(&self, account: Priority) -> bool {
        self.free(account) <= self.share / FREE_SPACE_FACTOR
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

    /// What does not fit in `max_parked` is charged to those who parked it, in proportion. What
    /// that would put past an account's share falls to the other accounts that park, least urgent
    /// first, or they could go on parking at the expense of one that has already stopped.
    fn share_out_overflow(
        &self,
        parked: &[u64; Priority::LIMIT],
        max_parked: u64,
    ) -> [u64; Priority::LIMIT] {
        let total: u64 = parked.iter().sum();
        let overflow = total.saturating_sub(max_parked);
        let most = |account: usize| parked[account].min(self.free(Priority(account as u8)));
        let mut charged = std::array::from_fn(|n| part(overflow, parked[n], total).min(most(n)));
        let mut rest = overflow - charged.iter().sum::<u64>();
        for (account, charged) in charged.iter_mut().enumerate().rev() {
            let more = rest.min(most(account) - *charged);
            *charged += more;
            rest -= more;
        }
        charged
    }

    fn free(&self, account: Priority) -> u64 {
        self.share.saturating_sub(self.used[account.index()])
    }

    fn holding(&self, partition: &Partition, account: Priority) -> u64 {
        self.held.get(partition).map_or(0, |held| held[account.index()])
    }
}

/// `amount` × `some` ÷ `all`, rounded down.
fn part(amount: u64, some: u64, all: u64) -> u64 {
    (u128::from(amount) * u128::from(some) / u128::from(all.max(1))) as u64
}
