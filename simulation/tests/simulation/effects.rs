//! What the handlers have done to the world outside, and what a user may expect of that.

use std::collections::{BTreeMap, BTreeSet};

use offramp_core::{Delivery, Offset, Partition};

use crate::kafka::Kafka;

type Address = (Partition, Offset);

#[derive(Default)]
pub struct Effects {
    /// The messages that have taken effect. Under exactly-once these are the receipts.
    applied: BTreeSet<Address>,
    dead_letters: BTreeSet<Address>,
    /// For each partition and key, the offset of the message that took effect last.
    last_values: BTreeMap<(Partition, u64), Offset>,
    /// An operator has moved the group back or its offsets have expired, so messages may repeat.
    pub was_rewound: bool,
}

impl Effects {
    pub fn has_receipt(&self, address: &Address) -> bool {
        self.applied.contains(address)
    }

    pub fn apply(&mut self, address: Address, key: u64, delivery: Delivery) {
        let is_first = self.applied.insert(address.clone());
        let may_repeat = delivery == Delivery::AtLeastOnce || self.was_rewound;
        assert!(is_first || may_repeat, "{address:?} takes effect twice under {delivery:?}");
        self.last_values.insert((address.0, key), address.1);
    }

    pub fn write_dead_letter(&mut self, address: Address, delivery: Delivery) {
        let contradicts = delivery == Delivery::ExactlyOnce && self.has_receipt(&address);
        assert!(!contradicts, "{address:?} has both a receipt and a dead letter");
        self.dead_letters.insert(address);
    }

    /// Every message has taken effect or is a dead letter. If the queue has always kept key order,
    /// each key ends with the value of its last message, apart from dead letters.
    pub fn check_end_state(&self, kafka: &Kafka, was_ordered: bool) {
        for (partition, log) in kafka {
            for (&offset, record) in &log.records {
                let address = (partition.clone(), offset);
                if self.dead_letters.contains(&address) || record.is_optional() {
                    continue;
                }
                assert!(self.applied.contains(&address), "{address:?} has never run");
                let last = self.last_values[&(partition.clone(), record.key)];
                // Under exactly-once a dead letter may run again alone, as the rest have receipts.
                let is_exempt =
                    record.key == 0 || self.dead_letters.contains(&(partition.clone(), last));
                assert!(
                    last >= offset || is_exempt || !was_ordered,
                    "the key of {address:?} ends with the older value of offset {last}"
                );
            }
        }
    }
}
