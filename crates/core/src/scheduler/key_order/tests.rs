use super::super::fixtures::{NOW, entry, settings, stage};
use super::*;
use crate::IndexEntry;

struct Keys {
    order: KeyOrder,
    table: MessageTable,
    unsettled: UnsettledCalls,
}

impl Keys {
    fn of(entries: &[IndexEntry]) -> (Self, Vec<MessageHandle>) {
        let (order, unsettled) = (KeyOrder::new(&settings()), UnsettledCalls::new(&settings(), []));
        let mut keys = Self { order, table: MessageTable::default(), unsettled };
        let messages = keys.add(entries);
        (keys, messages)
    }

    fn add(&mut self, entries: &[IndexEntry]) -> Vec<MessageHandle> {
        let messages = stage(&mut self.table, entries);
        for &message in &messages {
            let state = self.order.add(&mut self.table, message);
            self.table.set_state(message, state);
        }
        messages
    }

    fn ready(&mut self) -> Vec<(MessageHandle, Priority)> {
        self.order.advance(&mut self.table, &self.unsettled, NOW).ready
    }

    fn publish(&mut self, (first, priority): (MessageHandle, Priority)) -> u32 {
        let id = self.table.get(first).chain.unwrap();
        self.order.publish(&mut self.table, &self.unsettled, (id, first), (priority, u32::MAX))
    }

    /// Publishes the one ready chain to a worker that gets through at most `pace` of its messages.
    fn round_trip(&mut self, pace: usize) -> u32 {
        let ready = self.ready()[0];
        let (count, id) = (self.publish(ready), self.table.get(ready.0).chain.unwrap());
        let run = Recall::at(ready.1, 0);
        for (n, message) in Vec::from_iter(self.order.put_in_run(id, run)).into_iter().enumerate() {
            self.order.came_back(&self.table, message, n < pace);
            if n < pace {
                self.order.remove(&self.table, message);
            }
            let state = if n < pace { MessageState::Finished } else { MessageState::Blocked };
            self.table.set_state(message, state);
        }
        count
    }
}

#[test]
fn only_the_first_message_of_each_key_is_ready() {
    let (mut keys, messages) = Keys::of(&[entry(0), entry(1), IndexEntry { key: 2, ..entry(2) }]);
    assert_eq!(keys.ready(), [(messages[0], Priority(0)), (messages[2], Priority(0))]);
    keys.add(&[entry(3)]);
    assert_eq!(keys.ready(), []);
}

#[test]
fn what_is_published_together_follows_the_handlers_pace() {
    let (mut keys, _) = Keys::of(&Vec::from_iter((0..5_000).map(entry)));
    assert_eq!([1; 5].map(|pace| keys.round_trip(pace)), [16, 1, 2, 1, 2]);
    let quick = [usize::MAX; 12].map(|pace| keys.round_trip(pace));
    assert_eq!(quick, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 1024]);
    assert_eq!([0, 100, 100].map(|pace| keys.round_trip(pace)), [1024, 1024, 100]);
}

#[test]
fn a_ready_chain_is_offered_again_when_it_becomes_more_urgent() {
    let (mut keys, messages) = Keys::of(&[IndexEntry { priority: Priority(1), ..entry(0) }]);
    assert_eq!(keys.ready(), [(messages[0], Priority(1))]);
    keys.add(&[entry(1), IndexEntry { priority: Priority(1), ..entry(2) }]);
    assert_eq!(keys.ready(), [(messages[0], Priority(0))]);
    assert_eq!(keys.publish((messages[0], Priority(1))), 0);
    assert_eq!(keys.publish((messages[0], Priority(0))), 2);
}

#[test]
fn a_ready_message_loses_its_turn_to_an_earlier_one_of_its_key() {
    let (mut keys, _) = Keys::of(&[entry(5)]);
    let later = keys.ready()[0];
    keys.add(&[entry(4)]);
    let earlier = keys.ready()[0];
    assert_eq!((keys.publish(later), keys.publish(earlier)), (0, 2));
}
