//! A model of the state topic, and of a committer's term in it.

use offramp_core::{Checkpoint, CheckpointChange, Terms, Token};

#[derive(Debug, Default)]
pub struct StateTopic {
    /// The queue's user may create and use it.
    pub is_allowed: bool,
    pub is_unreachable: bool,
    /// Counts its deletions, and so stands for its topic id.
    pub id: u32,
    /// Each record's term, number and value. `None` while the topic does not exist.
    pub records: Option<Vec<(Token, u32, CheckpointChange)>>,
}

/// What a committer knows of the topic.
#[derive(Debug)]
pub struct Term {
    pub saved: Option<Checkpoint>,
    pub topic_id: u32,
    id: Token,
    written: u32,
    next_offset: usize,
}

impl Term {
    /// Reads the topic to its end, if it exists.
    pub fn load(topic: &StateTopic) -> Option<Self> {
        let (records, mut terms) = (topic.records.as_ref()?, Terms::default());
        for (offset, (term, number, change)) in (0..).zip(records) {
            terms.add(offset, *term, *number, change);
        }
        let saved = terms.newest_first().find_map(|changes| {
            changes.fold(None, |saved: Option<Checkpoint>, change| {
                let mut saved = saved.unwrap_or_default();
                saved.apply(change.clone());
                Some(saved)
            })
        });
        Some(Self {
            saved,
            topic_id: topic.id,
            id: Token(0),
            written: 0,
            next_offset: records.len(),
        })
    }

    pub fn has_begun(&self) -> bool {
        self.written > 0
    }

    /// Writes the record that begins a term with this id. False if another has written before it.
    pub fn begin(&mut self, topic: &mut StateTopic, id: Token) -> bool {
        (self.id, self.written) = (id, 0);
        self.append(topic, CheckpointChange::default())
    }

    /// Writes the term's snapshot or its next change. False if another has written before it.
    pub fn write(&mut self, topic: &mut StateTopic, checkpoint: Checkpoint) -> bool {
        let before = self.saved.take().filter(|_| self.written > 1);
        let is_stored = before.as_ref() == Some(&checkpoint)
            || self.append(topic, checkpoint.change_since(&before.unwrap_or_default()));
        self.saved = Some(checkpoint);
        is_stored
    }

    fn append(&mut self, topic: &mut StateTopic, change: CheckpointChange) -> bool {
        let is_reached = !topic.is_unreachable && topic.id == self.topic_id;
        let Some(records) = topic.records.as_mut().filter(|_| is_reached) else { return false };
        records.push((self.id, self.written, change));
        (self.written, self.next_offset) = (self.written + 1, self.next_offset + 1);
        records.len() == self.next_offset
    }
}
