//! The calls of whoever claims runs: a worker, or the committer for dead letters.

use std::collections::HashMap;
use std::time::Duration;

use offramp_core::{Outcome, Probe, Report, Run, SettledCall, Token, UnsettledCall};
use offramp_protocol::{InboxEvent, Stored, decode_claim};
use redis::Value;

use crate::script::{Call, EXCHANGE};
use crate::{Error, Store, new_token};

/// What stands for the worker in the names of sessions on the dead lane.
const NO_WORKER: u32 = 0;

/// One lease, the claims held under it, and the outcomes that Redis has yet to hear.
///
/// Its calls are numbered. Redis therefore knows a resend, and refuses the session if it has
/// revoked it or has lost any of its calls.
#[derive(Debug)]
pub struct Session {
    /// Its upper half names the worker, and stays when a session is refused and starts again.
    id: Token,
    calls: u64,
    letters: bool,
    claims: HashMap<ClaimId, Unreported>,
    report: Report,
    /// The calls whose end has become unknown, or known, since the last report.
    unsettled: Vec<UnsettledCall>,
    settled: Vec<SettledCall>,
}

/// A session's name, a call's number and a place in its reply.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ClaimId(Token, u64, usize);

#[derive(Debug)]
pub struct Claim {
    pub id: ClaimId,
    pub run: Run,
}

#[derive(Debug)]
struct Unreported {
    /// A bit for each ticket that has an outcome.
    reported: Vec<u8>,
    left: usize,
    changed: bool,
}

/// How much to claim: at least both counts, if the lanes have that much and the bytes allow.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClaimRequest {
    pub mode: ClaimMode,
    pub chains: usize,
    pub messages: usize,
    pub bytes: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ClaimMode {
    #[default]
    Work,
    /// The worker is quiet enough for a message that must run alone.
    Alone,
    Probe(Probe),
}

/// A call, ready to be sent as often as it takes.
pub struct Exchange(Call);

#[derive(Debug)]
pub struct ClaimResult {
    pub claims: Vec<Claim>,
    pub left: LaneBacklog,
    /// Under a rate limit, the wait for the first start and the time between starts.
    pub pace: Option<(Duration, Duration)>,
}

/// What the lanes still hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LaneBacklog {
    Nothing,
    More,
    /// The next message must run alone.
    Suspect,
    /// The rate limit gives out no start yet.
    Limited,
}

impl Session {
    /// A session on the work lanes.
    pub fn for_work() -> Self {
        Self::new(false, new_token().0 as u32 | 1)
    }

    /// A session on the dead lane.
    pub fn for_letters() -> Self {
        Self::new(true, NO_WORKER)
    }

    fn new(letters: bool, worker: u32) -> Self {
        Self {
            id: Token((u64::from(worker) << 32) | (new_token().0 >> 32)),
            calls: 0,
            letters,
            claims: HashMap::new(),
            report: Report::default(),
            unsettled: Vec::new(),
            settled: Vec::new(),
        }
    }

    /// Notes the outcomes of a claim's tickets, by position. False if the claim is not this
    /// session's: it was refused, and someone else will run its messages.
    pub fn add_outcomes(
        &mut self,
        claim: &Claim,
        outcomes: impl IntoIterator<Item = (usize, Outcome)>,
    ) -> bool {
        let Some(open) = self.claims.get_mut(&claim.id) else { return false };
        for (entry, outcome) in outcomes {
            let (byte, bit) = (&mut open.reported[entry / 8], 1 << (entry % 8));
            assert!(*byte & bit == 0, "a ticket has one outcome");
            *byte |= bit;
            open.left -= 1;
            open.changed = true;
            self.report.push(claim.run.message(&claim.run.entries[entry]), outcome);
        }
        true
    }

    /// The report that the next call will carry.
    pub fn report(&mut self) -> &mut Report {
        &mut self.report
    }

    /// Must come no later than the outcome of the call's message.
    pub fn note_unsettled(&mut self, call: UnsettledCall) {
        self.unsettled.push(call);
    }

    pub fn note_settled(&mut self, id: Token, succeeded: bool) {
        self.settled.push(SettledCall { id, succeeded });
    }

    /// Whether there is anything for [`Self::exchange`] to tell.
    pub fn has_news(&self) -> bool {
        !(self.report.is_empty() && self.unsettled.is_empty() && self.settled.is_empty())
    }

    /// Whether Redis counts any message as claimed by this session, as of the last call.
    pub fn has_claims(&self) -> bool {
        !self.claims.is_empty()
    }

    /// Packs the next call. It must be answered before another is packed.
    pub fn exchange(&mut self, store: &Store, want: ClaimRequest) -> Exchange {
        let mut report = std::mem::take(&mut self.report);
        report.letters = self.letters;
        let mut call = self.begin(store);
        call.arg(self.unsettled.len() + usize::from(!report.is_empty()) + self.settled.len());
        for unsettled in self.unsettled.drain(..) {
            add_event(&mut call, &unsettled);
        }
        if !report.is_empty() {
            add_event(&mut call, &report);
        }
        for settled in self.settled.drain(..) {
            add_event(&mut call, &settled);
        }
        call.arg(self.claims.values().filter(|open| open.changed).count());
        self.claims.retain(|ClaimId(session, number, n), open| {
            if std::mem::take(&mut open.changed) {
                call.arg(format!("{session}:{number}:{n}"));
                call.arg(if open.left == 0 { &[][..] } else { &open.reported });
            }
            open.left > 0
        });
        self.end(call, want)
    }

    /// The same, but the outcomes stay for a later call.
    pub fn claim(&mut self, store: &Store, want: ClaimRequest) -> Exchange {
        let mut call = self.begin(store);
        call.arg(0).arg(0);
        self.end(call, want)
    }

    fn begin(&mut self, store: &Store) -> Call {
        self.calls += 1;
        let mut call = EXCHANGE.call();
        call.arg(self.id.to_string()).arg(self.calls).arg(store.lease_millis());
        call
    }

    fn end(&self, mut call: Call, want: ClaimRequest) -> Exchange {
        let (mode, probe) = match want.mode {
            _ if self.letters => ("dead", 0.0),
            ClaimMode::Work => ("work", 0.0),
            ClaimMode::Alone => ("alone", 0.0),
            ClaimMode::Probe(Probe::Newest) => ("probe", 1.0),
            ClaimMode::Probe(Probe::Random) => ("probe", fastrand::f64()),
        };
        call.arg(mode).arg(want.chains).arg(want.messages).arg(want.bytes).arg(probe);
        Exchange(call)
    }

    /// Takes in Redis's answer. `None` if the session was refused: it then starts again under a
    /// new name, and whatever it had claimed is no longer its own.
    pub fn receive(&mut self, reply: ExchangeReply) -> Option<ClaimResult> {
        let Some(left) = reply.left else {
            *self = Self::new(self.letters, (self.id.0 >> 32) as u32);
            return None;
        };
        let claim = |(n, run): (usize, Run)| {
            let (id, left) = (ClaimId(self.id, self.calls, n + 1), run.entries.len());
            self.claims.insert(
                id,
                Unreported { reported: vec![0; left.div_ceil(8)], left, changed: false },
            );
            Claim { id, run }
        };
        let claims = reply.runs.into_iter().enumerate().map(claim).collect();
        Some(ClaimResult { claims, left, pace: reply.pace })
    }
}

/// What Redis said to an [`Exchange`], for [`Session::receive`].
#[derive(Debug)]
pub struct ExchangeReply {
    runs: Vec<Run>,
    left: Option<LaneBacklog>,
    pace: Option<(Duration, Duration)>,
}

impl Store {
    /// Reports outcomes, renews the lease and claims more.
    pub async fn exchange(&self, exchange: &Exchange) -> Result<ExchangeReply, Error> {
        let (left, wait_micros, interval_nanos, runs): (String, u64, u64, Vec<Vec<u8>>) =
            self.run(&exchange.0).await?;
        let left = match left.as_str() {
            "empty" => Some(LaneBacklog::Nothing),
            "more" => Some(LaneBacklog::More),
            "suspect" => Some(LaneBacklog::Suspect),
            "limited" => Some(LaneBacklog::Limited),
            _ => None,
        };
        let runs = runs.iter().map(|run| Run::decode(run)).collect::<Result<_, _>>()?;
        let pace = (Duration::from_micros(wait_micros), Duration::from_nanos(interval_nanos));
        Ok(ExchangeReply { runs, left, pace: (interval_nanos > 0).then_some(pace) })
    }

    /// Waits until the work lanes may have something, or for `limit`. Whoever is woken must call
    /// [`Self::exchange`], which wakes the next.
    pub async fn await_work(&self, limit: Duration) -> Result<(), Error> {
        self.await_wake(self.keys().wake_workers(), limit).await
    }

    /// The same for the dead lane.
    pub async fn await_letters(&self, limit: Duration) -> Result<(), Error> {
        self.await_wake(self.keys().wake_committer(), limit).await
    }

    /// Waits until someone asks for a round of the committer, or for `limit`.
    pub async fn await_commit_request(&self, limit: Duration) -> Result<(), Error> {
        self.await_wake(self.keys().wake_commits(), limit).await
    }

    async fn await_wake(&self, list: String, limit: Duration) -> Result<(), Error> {
        let seconds = limit.as_secs_f64().max(0.001);
        let mut command = redis::cmd("BLPOP");
        self.0
            .blocking
            .query_waiting::<Value>(command.arg(list).arg(seconds), limit)
            .await
            .map(drop)
    }

    /// What every claim has yet to report, at one moment.
    pub(crate) async fn claims(&self) -> Result<Vec<Run>, Error> {
        let fields: HashMap<String, Vec<u8>> =
            self.0.connection.query(redis::cmd("HGETALL").arg(self.keys().claims())).await?;
        let read = |(id, run): (&str, &Vec<u8>)| {
            let reported = fields.get(&format!("r{id}")).map_or(&[][..], Vec::as_slice);
            Ok(decode_claim(run, reported)?)
        };
        fields
            .iter()
            .filter_map(|(field, run)| Some((field.strip_prefix('c')?, run)))
            .map(read)
            .collect()
    }
}

/// The worker that a session of this name belongs to.
pub(crate) fn worker_of(session: &str) -> Option<u32> {
    u32::from_str_radix(session.get(..8)?, 16).ok().filter(|worker| *worker != NO_WORKER)
}

fn add_event<E: InboxEvent>(call: &mut Call, event: &E) {
    call.arg(E::KIND).bytes(event.encode());
}
