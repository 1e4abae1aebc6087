//! Finds the checkpoint that counts among the records of the state topic.
//!
//! A committer writes in *terms*, each with a random id. Record 0 of a term only marks its
//! beginning. A snapshot follows, and then changes. The term that began last counts, once its
//! snapshot is complete.
//!
//! A committer reads the whole topic before it begins a term, and uses the term only for as long as
//! its records land at consecutive offsets. One that was frozen therefore cannot undo what its
//! successor has written: it can only add to a term that no longer counts.

use std::collections::BTreeMap;

use foldhash::HashMap;

use crate::{Offset, Token};

#[derive(Debug)]
pub struct Terms<T> {
    beginnings: BTreeMap<Offset, Token>,
    records: HashMap<Token, BTreeMap<u32, T>>,
}

impl<T> Default for Terms<T> {
    fn default() -> Self {
        Self { beginnings: BTreeMap::new(), records: HashMap::default() }
    }
}

impl<T> Terms<T> {
    pub fn add(&mut self, offset: Offset, term: Token, number: u32, record: T) {
        match number {
            0 => drop(self.beginnings.insert(offset, term)),
            _ => drop(self.records.entry(term).or_default().insert(number, record)),
        }
    }

    /// Each term's records from number 1 until one is missing. The newest term comes first.
    pub fn newest_first(mut self) -> impl Iterator<Item = impl Iterator<Item = T>> {
        self.beginnings.into_values().rev().map(move |term| {
            let records = self.records.remove(&term).unwrap_or_default().into_iter().zip(1..);
            records.map_while(|((number, record), expected)| (number == expected).then_some(record))
        })
    }
}
