//! How far each priority of a partition is staged, and look-ahead.
//!
//! A cursor is the set of offsets at which its priority is still to be staged. Any reader that
//! reads on from at or before a cursor may move it, so which reader runs where is a matter of
//! speed and never of correctness.

use serde::{Deserialize, Serialize};

use crate::{Delivery, Label, Offset, Offsets, Order, Priority, Rules, Standing, Token, TopicId};

/// How records are shared out among a partition's cursors.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Labelling {
    pub rules: Rules,
    /// One cursor serves all priorities: there is no look-ahead.
    pub united: bool,
}

impl Labelling {
    pub fn new(rules: Rules, order: Order, delivery: Delivery) -> Self {
        let by_topic_only = rules.header.is_none() && rules.field.is_none();
        let united = by_topic_only || order != Order::None || delivery == Delivery::AtMostOnce;
        Self { rules, united }
    }

    /// Tells labellings apart in places that have no room for the rules.
    pub fn hash(&self) -> u64 {
        let json = serde_json::to_vec(self).expect("rules have only text keys");
        xxhash_rust::xxh3::xxh3_64(&json)
    }

    fn cursor_count(&self) -> usize {
        if self.united { 1 } else { self.rules.levels.len() }
    }

    /// The level whose share of `max_staged` pays for what a cursor stages.
    pub fn account(&self, cursor: usize, topic: &str) -> &str {
        let priority =
            if self.united { self.rules.of_topic(topic) } else { Priority(cursor as u8) };
        self.rules.name(priority)
    }
}

/// The offsets below `end` that no earlier era covers, and the rules that label them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Era {
    labelling: Labelling,
    hash: u64,
    end: Offset,
    cursors: Vec<Offsets>,
}

/// A partition's cursors. Only the last era is endless; older ones last until they are staged.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursors {
    pub generation: u32,
    /// Names this opening of the partition. Batches of any other opening are void.
    pub opening: Token,
    pub topic_id: TopicId,
    eras: Vec<Era>,
    /// How many records look-ahead has passed over that are still to be staged.
    passed_over: u64,
    /// [`Standing::ahead`] and [`Standing::version`] when the partition was opened.
    ahead: Offset,
    version: u64,
}

/// One stretch of reading, with the cursors that it may move.
#[derive(Debug)]
pub struct Pass {
    /// For each era, a bit for each cursor, and the topic's priority under that era's rules.
    eras: Vec<(u8, Priority)>,
    furthest: Offset,
}

/// A record that a pass stages.
#[derive(Clone, Copy, Debug)]
pub struct Admitted<'a> {
    pub label: Label,
    /// The labelling that holds at its offset, and that labelling's hash.
    pub labelling: &'a Labelling,
    pub hash: u64,
    /// Where its range of the cursor ends. Between two records that differ in this lie messages that
    /// were finished before the partition was opened.
    pub range_end: Offset,
}

impl Cursors {
    pub fn open(standing: &Standing, labelling: &Labelling, opening: Token) -> Self {
        let (hash, count) = (labelling.hash(), labelling.cursor_count());
        let all = Offsets::union(&standing.left);
        let cursors = if standing.labelling == hash && standing.left.len() == count {
            standing.left.clone()
        } else {
            vec![all.clone(); count]
        };
        let mut opened = Self {
            generation: standing.generation,
            opening,
            topic_id: standing.topic_id,
            eras: vec![Era { labelling: labelling.clone(), hash, end: Offset::MAX, cursors }],
            passed_over: 0,
            ahead: standing.ahead,
            version: standing.version,
        };
        opened.passed_over = all.count_below(opened.furthest());
        opened
    }

    /// Applies other rules from the furthest cursor on. The old ones serve below it, so that no
    /// record is skipped or staged twice.
    pub fn relabel(&mut self, labelling: &Labelling) {
        if self.current().labelling == *labelling {
            return;
        }
        let boundary = self.furthest();
        for era in &mut self.eras {
            era.end = era.end.min(boundary);
            era.cursors.iter_mut().for_each(|cursor| cursor.remove_from(boundary));
        }
        let cursors = vec![Offsets::from_start(boundary); labelling.cursor_count()];
        let hash = labelling.hash();
        self.eras.push(Era { labelling: labelling.clone(), hash, end: Offset::MAX, cursors });
        self.tidy();
    }

    /// Where each account's reader should be. Accounts at one offset share the reader of the most
    /// urgent of them for which `leads` holds.
    pub fn readers(
        &self,
        topic: &str,
        leads: impl Fn(Priority) -> bool,
    ) -> [Option<Offset>; Priority::LIMIT] {
        let next = self.next_by_account(topic);
        std::array::from_fn(|account| {
            let shared =
                |other: usize| next[other] == next[account] && leads(Priority(other as u8));
            next[account].filter(|_| !(0..account).any(shared))
        })
    }

    /// The next offset to be staged for each account.
    pub fn next_by_account(&self, topic: &str) -> [Option<Offset>; Priority::LIMIT] {
        let mut next = [None; Priority::LIMIT];
        for (_, _, account, first) in self.movable(topic) {
            let lowest: &mut Option<Offset> = &mut next[account.index()];
            *lowest = Some(lowest.map_or(first, |lowest| lowest.min(first)));
        }
        next
    }

    /// Starts a stretch of reading at `position`, for the accounts that have room.
    pub fn begin(&self, topic: &str, position: Offset, room: impl Fn(Priority) -> bool) -> Pass {
        let mut eras: Vec<_> =
            self.eras.iter().map(|era| (0, era.labelling.rules.of_topic(topic))).collect();
        for (era, cursor, account, first) in self.movable(topic) {
            if first >= position && room(account) {
                eras[era].0 |= 1 << cursor;
            }
        }
        Pass { eras, furthest: self.furthest() }
    }

    /// Decides whether the record at `offset` is staged by this pass, and under which labelling.
    /// `label` gets the rules that hold there and the topic's priority.
    pub fn admit(
        &mut self,
        pass: &Pass,
        offset: Offset,
        label: impl FnOnce(&Rules, Priority) -> Label,
    ) -> Option<Admitted<'_>> {
        let index = self.eras.iter().position(|era| offset < era.end)?;
        let (era, (moving, topic)) = (&self.eras[index], pass.eras[index]);
        let label = label(&era.labelling.rules, topic);
        let cursor = if era.labelling.united { 0 } else { label.priority.index() };
        let range = era.cursors[cursor].range_of(offset).filter(|_| moving & (1 << cursor) != 0);
        let staged = range.is_some();
        if staged && offset < pass.furthest {
            self.passed_over = self.passed_over.saturating_sub(1);
        } else if !staged && offset >= pass.furthest && moving != 0 {
            self.passed_over += 1;
        }
        Some(Admitted { label, labelling: &era.labelling, hash: era.hash, range_end: range?.end })
    }

    /// Ends a pass that has offered every record below `position` to [`Self::admit`].
    pub fn advance(&mut self, pass: Pass, position: Offset) {
        for (era, (moving, _)) in self.eras.iter_mut().zip(pass.eras) {
            for (index, cursor) in era.cursors.iter_mut().enumerate() {
                if moving & (1 << index) != 0 {
                    cursor.remove_below(position);
                }
            }
        }
        self.tidy();
    }

    /// Gives up what retention took below `log_start`, and says how many offsets that was.
    pub fn skip_to(&mut self, log_start: Offset) -> u64 {
        let lost = Offsets::union(self.all()).count_below(log_start);
        for era in &mut self.eras {
            era.cursors.iter_mut().for_each(|cursor| cursor.remove_below(log_start));
        }
        self.tidy();
        lost
    }

    /// What is not staged yet. Older eras count for every priority, since the form has room for
    /// one labelling only.
    pub fn standing(&self) -> Standing {
        let (current, older) = self.eras.split_last().expect("there is always an era");
        let with_older = |cursor| {
            Offsets::union(older.iter().flat_map(|era| &era.cursors).chain(std::iter::once(cursor)))
        };
        Standing {
            generation: self.generation,
            topic_id: self.topic_id,
            labelling: current.hash,
            ahead: self.ahead,
            version: self.version,
            left: current.cursors.iter().map(with_older).collect(),
        }
    }

    pub fn slowest(&self) -> Offset {
        self.all().filter_map(Offsets::first).min().unwrap_or(0)
    }

    pub fn furthest(&self) -> Offset {
        self.current().cursors.iter().filter_map(Offsets::last_start).max().unwrap_or(0)
    }

    /// How many records of a log that ends at `end` are not staged. Zero only if none is.
    pub fn unread(&self, end: Offset) -> u64 {
        let furthest = self.furthest();
        let behind = self.passed_over.max(u64::from(self.slowest() < furthest));
        behind + u64::try_from(end - furthest).unwrap_or(0)
    }

    /// Whether cursors that were read from Redis are as the methods above leave them.
    pub fn is_sound(&self) -> bool {
        let is_sound = |era: &Era| {
            let rules = &era.labelling.rules;
            let mut used =
                rules.values.values().chain(rules.topics.values()).chain([&rules.default]);
            rules.levels.len() <= Priority::LIMIT
                && used.all(|priority| priority.index() < rules.levels.len())
                && era.cursors.len() == era.labelling.cursor_count()
                && era.cursors.iter().any(|cursor| cursor.first().is_some_and(|first| first >= 0))
        };
        !self.eras.is_empty() && self.eras.iter().all(is_sound)
    }

    fn current(&self) -> &Era {
        self.eras.last().expect("there is always an era")
    }

    fn all(&self) -> impl Iterator<Item = &Offsets> {
        self.eras.iter().flat_map(|era| &era.cursors)
    }

    /// Era, cursor, account and first offset of each cursor that may move. A united cursor waits
    /// for the older eras, or a key's later messages could be staged before its earlier ones.
    fn movable(&self, topic: &str) -> impl Iterator<Item = (usize, usize, Priority, Offset)> {
        let rules = &self.current().labelling.rules;
        let eras = self.eras.iter().enumerate();
        eras.filter(|(index, era)| *index == 0 || !era.labelling.united).flat_map(
            move |(index, era)| {
                era.cursors.iter().enumerate().filter_map(move |(cursor, left)| {
                    let account = rules.level(era.labelling.account(cursor, topic));
                    Some((index, cursor, account, left.first()?))
                })
            },
        )
    }

    fn tidy(&mut self) {
        self.eras.retain(|era| era.cursors.iter().any(|cursor| cursor.first().is_some()));
        self.passed_over = self.passed_over.min(self.furthest().abs_diff(self.slowest()));
    }
}
