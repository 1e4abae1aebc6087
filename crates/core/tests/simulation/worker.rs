//! A model of a worker, and of the committer's writing of dead letters, which claims the same way.

use std::collections::VecDeque;
use std::time::Duration;

use offramp_core::{MessageRef, Outcome, PayloadId, Report, Run, Ticket};

use crate::kafka::Nature;
use crate::redis::{Call, Reply, Want};
use crate::world::{Env, Process};

type Chain = VecDeque<(MessageRef, PayloadId, Ticket)>;

pub struct Worker {
    session: u64,
    calls: u64,
    chains: Vec<Chain>,
    report: Report,
    unanswered: Option<Call>,
}

impl Worker {
    pub fn new(env: &mut Env, letters: bool) -> Self {
        let (session, report) = (env.rng.u64(..), empty_report(letters));
        Self { session, calls: 0, chains: Vec::new(), report, unanswered: None }
    }

    fn call(&mut self, env: &mut Env) {
        let letters = self.report.letters;
        let call = self.unanswered.take().unwrap_or_else(|| {
            self.calls += 1;
            let want = match env.rng.u8(..10) {
                _ if self.chains.len() > 3 => Want::Chains(0),
                0 => Want::Probe(env.rng.u16(..).into()),
                _ => Want::Chains(env.rng.usize(1..6)),
            };
            let report = std::mem::replace(&mut self.report, empty_report(letters));
            Call { session: self.session, number: self.calls, report, want }
        });
        let claims = match env.redis.call(&call, env.step) {
            Reply::Reset => return *self = Self::new(env, letters),
            Reply::Repeated(claims) => claims,
            Reply::Accepted(claim) => {
                env.promises.reported(&call.report);
                let claim =
                    claim.inspect(|(run, order)| env.promises.claimed(run, *order, &env.kafka));
                claim.into_iter().map(|(run, _)| run).collect()
            }
        };
        if env.loses_reply() {
            self.unanswered = Some(call);
        } else {
            claims.iter().for_each(|claim| self.accept(claim));
        }
    }

    fn accept(&mut self, claim: &Run) {
        for chain in claim.tickets.chunk_by(|_, next| next.follows) {
            let job = |ticket: &Ticket| (claim.message(ticket), claim.payload(ticket), *ticket);
            self.chains.push(chain.iter().map(job).collect());
        }
    }

    fn work(&mut self, env: &mut Env) {
        let mut chain = self.chains.swap_remove(env.rng.usize(..self.chains.len()));
        let (message, id, ticket) = chain.pop_front().expect("no chain is empty");
        let Some(outcome) = self.handle(env, message, id, ticket) else {
            return *self = Self::new(env, false);
        };
        let kept = match outcome {
            Outcome::Done if env.one_in(20) => env.rng.usize(..=chain.len()),
            Outcome::Done => chain.len(),
            _ => 0,
        };
        self.report.starts.push((message, env.now));
        self.report.push(message, outcome);
        chain.drain(kept..).for_each(|(message, ..)| self.report.push(message, Outcome::Returned));
        self.chains.extend((kept > 0).then_some(chain));
    }

    /// `None` if the message kills the worker.
    fn handle(
        &self,
        env: &mut Env,
        message: MessageRef,
        id: PayloadId,
        ticket: Ticket,
    ) -> Option<Outcome> {
        let Some(payloads) = env.redis.payload(id) else {
            if env.redis.payload(PayloadId { edition: id.edition + 1, ..id }).is_some() {
                env.promises.seen.insert("a ticket outlived its edition");
            }
            return Some(Outcome::Missing { edition: id.edition });
        };
        let (partition, offset) = env.promises.source(message);
        let record = env.kafka[partition].records[&offset];
        let payload = &payloads[ticket.start as usize..][..ticket.bytes as usize];
        assert!(
            payload == record.payload(offset),
            "the ticket of {partition}@{offset} names other bytes"
        );

        let after = env.rng.bool().then(|| Duration::from_millis(env.rng.u64(..1_500)));
        let error = "é".repeat(env.rng.usize(..200));
        Some(match record.nature {
            _ if env.calm => Outcome::Done,
            _ if env.one_in(30) => Outcome::Busy { after, error },
            _ if self.report.letters => Outcome::Done,
            _ if env.one_in(30) => Outcome::Returned,
            _ if env.one_in(60) => Outcome::Unreached { error },
            Nature::Killer => return None,
            Nature::Bad if env.one_in(3) => Outcome::Reject { error },
            Nature::Bad => Outcome::Retry { after, error },
            Nature::Flaky if env.one_in(2) => Outcome::Retry { after, error },
            Nature::Good | Nature::Flaky => Outcome::Done,
        })
    }
}

impl Process for Worker {
    fn step(&mut self, env: &mut Env) {
        if self.chains.is_empty() || env.rng.u8(..3) == 0 {
            self.call(env);
        } else {
            self.work(env);
        }
    }
}

fn empty_report(letters: bool) -> Report {
    let mut report = Report::default();
    report.letters = letters;
    report
}
