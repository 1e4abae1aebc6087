//! A model of a queue's state in Redis. Each method is one atomic script.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use offramp_core::{
    BatchId, Charge, Cursors, Decisions, Entry, Event, Index, Lane, Marks, MessageRef, Order,
    Partition, PayloadId, Progress, Report, Run, Staged, Standing, Summary, Token, UnsettledCall,
    Usage,
};

#[derive(Clone, Debug, Default)]
pub struct Redis {
    pub partitions: BTreeMap<Partition, Opened>,
    pub batches: BTreeMap<(BatchId, u8), Batch>,
    pub usage: BTreeMap<(Partition, String, bool), i64>,
    pub inbox: VecDeque<(u64, Event)>,
    /// In claiming order, each with the `order` that it was published under.
    pub lanes: Vec<(Run, Order)>,
    pub sessions: BTreeMap<u64, Session>,
    pub token: Token,
    pub summary: Summary,
    pub unsettled: BTreeMap<u64, UnsettledCall>,
    /// Counts the writes, and numbers the events.
    pub version: u64,
}

#[derive(Clone, Debug)]
pub struct Opened {
    pub cursors: Cursors,
    pub token: Token,
    pub staged: Staged,
    pub progress: Progress,
}

#[derive(Clone, Debug)]
pub struct Batch {
    pub index: Index,
    pub payload: Vec<u8>,
    pub marks: Option<Marks>,
    /// The services cannot see it any more; the checks still can.
    pub evicted: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Session {
    calls: u64,
    reply: Vec<Run>,
    /// What is left of each claim.
    pub claims: Vec<Run>,
    pub heard_at: u64,
}

#[derive(Clone, Debug)]
pub struct Staging {
    pub from: Token,
    pub to: Token,
    pub cursors: Cursors,
    pub staged: Staged,
    pub batches: Vec<Batch>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub session: u64,
    /// Counts from 1.
    pub number: u64,
    pub report: Report,
    pub want: Want,
}

#[derive(Clone, Copy, Debug)]
pub enum Want {
    Chains(usize),
    /// Any one chain, chosen by this number.
    Probe(usize),
}

pub enum Reply {
    Reset,
    Repeated(Vec<Run>),
    Accepted(Option<(Run, Order)>),
}

/// How a compare-and-set ended.
#[derive(PartialEq, Eq)]
pub enum Write {
    Applied,
    AlreadyThere,
    Refused,
}

impl Redis {
    pub fn flush(&mut self) {
        *self = Self { version: self.version + 1, ..Self::default() };
    }

    /// Goes back to what a replica had.
    pub fn fail_over(&mut self, replica: Self) {
        *self = Self { version: self.version + 1, ..replica };
    }

    pub fn tell(&mut self, event: Event) {
        self.version += 1;
        self.inbox.push_back((self.version, event));
    }

    pub fn open(&mut self, partition: &Partition, standing: Standing, cursors: Cursors) {
        let staged = Staged {
            partition: partition.clone(),
            opening: cursors.opening,
            standing: cursors.standing(),
            more_coming: false,
            unknown_priorities: 0,
        };
        self.tell(Event::Staged(staged.clone(), Vec::new()));
        let (token, progress) = (cursors.opening, Progress::opened(partition.clone(), standing));
        let opened = Opened { cursors, token, staged, progress };
        if self.partitions.insert(partition.clone(), opened).is_some() {
            self.take_over(token);
        }
    }

    pub fn stage(&mut self, staging: Staging) -> Write {
        let Staging { from, to, cursors, staged, batches } = staging;
        match self.partitions.get_mut(&staged.partition) {
            Some(opened) if opened.token == to => return Write::AlreadyThere,
            Some(opened) if opened.token == from => {
                (opened.token, opened.cursors, opened.staged) = (to, cursors, staged.clone());
            }
            _ => return Write::Refused,
        }
        self.tell(Event::Staged(staged, batches.iter().map(|batch| batch.index.clone()).collect()));
        for batch in batches {
            let Index { partition, account, .. } = batch.index.clone();
            let bytes = Charge::fresh(&batch.index).bytes as i64;
            self.charge(&Usage { partition, level: account, parked: false, bytes });
            self.batches.insert(key(batch.index.id), batch);
        }
        Write::Applied
    }

    pub fn take_over(&mut self, token: Token) {
        self.lanes.clear();
        self.token = token;
    }

    /// Applies decisions, and drops the `handled` events.
    pub fn decide(
        &mut self,
        (from, to): (Token, Token),
        decisions: &Decisions,
        order: Order,
        handled: &[u64],
    ) -> Write {
        if self.token != from {
            return if self.token == to { Write::AlreadyThere } else { Write::Refused };
        }
        // A failover may undo events and leave the token as it was.
        if !self.inbox.iter().map(|(number, _)| number).take(handled.len()).eq(handled) {
            return Write::Refused;
        }
        if decisions.lost {
            self.flush();
            return Write::Applied;
        }
        self.token = to;
        self.version += 1;
        for copying in &decisions.copies {
            let old = &self.batches[&key(copying.from)];
            let ranges = copying.ranges.iter();
            let parts: Vec<_> = ranges
                .map(|range| &old.payload[range.start as usize..range.end as usize])
                .collect();
            let (index, evicted) = (copying.index.clone(), old.evicted);
            let copy = Batch { index, payload: parts.concat(), marks: None, evicted };
            self.batches.insert(key(copying.index.id), copy);
        }
        for id in &decisions.freed {
            self.batches.remove(&key(*id)).expect("what is freed is stored");
        }
        for (id, marks) in &decisions.marks {
            self.batches.get_mut(&key(*id)).expect("what is marked is stored").marks =
                Some(marks.clone());
        }
        self.lanes.extend(decisions.runs.iter().map(|run| (run.clone(), order)));
        self.lanes
            .sort_by_key(|(run, _)| (run.header.lane, run.header.turn, run.header.first_offset));
        for recall in &decisions.recalls {
            let is_meant = |(run, _): &mut (Run, Order)| {
                run.header.lane == recall.lane
                    && recall.turn.is_none_or(|turn| turn == run.header.turn)
            };
            for (run, _) in self.lanes.extract_if(.., is_meant).collect::<Vec<_>>() {
                self.tell(Event::Recalled(run));
            }
        }
        decisions.usage.iter().for_each(|usage| self.charge(usage));
        for progress in &decisions.progress {
            self.partitions.get_mut(&progress.partition).expect("it is open").progress =
                progress.clone();
        }
        for (id, call) in &decisions.unsettled {
            match call {
                Some(call) => self.unsettled.insert(id.0, call.clone()),
                None => self.unsettled.remove(&id.0),
            };
        }
        self.summary = decisions.summary.clone();
        self.inbox.drain(..handled.len());
        Write::Applied
    }

    pub fn call(&mut self, call: &Call, step: u64) -> Reply {
        if call.number == 1 {
            self.sessions.entry(call.session).or_default();
        }
        let Some(session) = self.sessions.get_mut(&call.session) else { return Reply::Reset };
        session.heard_at = step;
        if call.number == session.calls {
            return Reply::Repeated(session.reply.clone());
        } else if call.number != session.calls + 1 {
            return Reply::Reset;
        }
        session.calls = call.number;
        if !call.report.is_empty() {
            let event = Event::Reported(call.report.clone());
            let reported: BTreeSet<MessageRef> = event.messages().into_iter().collect();
            for claim in &mut session.claims {
                let tickets = claim.tickets.iter().copied();
                claim.tickets =
                    tickets.filter(|ticket| !reported.contains(&claim.message(ticket))).collect();
            }
            session.claims.retain(|claim| !claim.tickets.is_empty());
            self.tell(event);
        }
        let claim = self.claim(call.report.letters, call.want);
        let session = self.sessions.get_mut(&call.session).expect("it was just there");
        session.reply = claim.iter().map(|(run, _)| run.clone()).collect();
        session.claims.extend(session.reply.clone());
        Reply::Accepted(claim)
    }

    pub fn revoke(&mut self, session: u64) {
        for claim in self.sessions.remove(&session).into_iter().flat_map(|session| session.claims) {
            self.tell(Event::Revoked(claim));
        }
    }

    pub fn payload(&self, id: PayloadId) -> Option<&[u8]> {
        self.batches.get(&key(id)).filter(|batch| !batch.evicted).map(|batch| &batch.payload[..])
    }

    pub fn usage(&self) -> Vec<Usage> {
        let all = self.usage.clone().into_iter();
        all.map(|((partition, level, parked), bytes)| Usage { partition, level, parked, bytes })
            .collect()
    }

    pub fn claimed(&self) -> impl Iterator<Item = MessageRef> {
        self.sessions.values().flat_map(|session| &session.claims).flat_map(Run::messages)
    }

    fn claim(&mut self, letters: bool, want: Want) -> Option<(Run, Order)> {
        let is_open = |&place: &usize| match self.lanes[place].0.header.lane {
            Lane::Dead => letters,
            Lane::Work(lane) => !letters && self.summary.gate.is_none_or(|gate| lane <= gate),
        };
        let open: Vec<_> = (0..self.lanes.len()).filter(is_open).collect();
        let (pick, count) = match want {
            Want::Chains(0) => return None,
            Want::Chains(count) => (0, count),
            Want::Probe(pick) => (pick, 1),
        };
        let place = open[pick.checked_rem(open.len())?];
        let (run, order) = &mut self.lanes[place];
        let heads: Vec<_> = (0..run.tickets.len()).filter(|&n| !run.tickets[n].follows).collect();
        let first = pick % heads.len();
        let end = heads.get(first + count).copied().unwrap_or(run.tickets.len());
        let tickets = run.tickets.drain(heads[first]..end).collect();
        let claim = (Run { header: run.header.clone(), tickets }, *order);
        self.lanes.retain(|(run, _)| !run.tickets.is_empty());
        Some(claim)
    }

    fn charge(&mut self, usage: &Usage) {
        let account = (usage.partition.clone(), usage.level.clone(), usage.parked);
        *self.usage.entry(account).or_default() += usage.bytes;
        self.usage.retain(|_, bytes| *bytes != 0);
    }
}

impl Batch {
    /// The entries that the marks do not call finished.
    pub fn unfinished(&self) -> impl Iterator<Item = &Entry> {
        let bits = self.marks.as_ref().map_or(&[][..], |marks| &marks.finished);
        let is_open = |n: usize| bits.get(n / 8).is_none_or(|byte| byte & (1 << (n % 8)) == 0);
        self.index
            .entries
            .iter()
            .enumerate()
            .filter_map(move |(n, entry)| is_open(n).then_some(entry))
    }
}

fn key(id: PayloadId) -> (BatchId, u8) {
    (id.batch, id.edition)
}
