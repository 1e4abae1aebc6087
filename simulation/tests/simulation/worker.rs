//! A model of a worker, and of the committer's writing of dead letters, which claims the same way.

use std::collections::VecDeque;
use std::time::Duration;

use offramp_core::{Delivery, MessageRef, Outcome, PayloadId, Report, Run, RunEntry};
use offramp_simulation::{Demand, WorkerCall, WorkerReply};

use crate::kafka::Nature;
use crate::world::{Env, Process};

type Chain = VecDeque<(MessageRef, PayloadId, RunEntry)>;

pub struct Worker {
    session: u64,
    calls: u64,
    chains: Vec<Chain>,
    report: Report,
    unanswered: Option<WorkerCall>,
}

impl Worker {
    pub fn new(env: &mut Env, letters: bool) -> Self {
        let (session, report) = (env.rng.u64(..), Report { letters, ..Report::default() });
        Self { session, calls: 0, chains: Vec::new(), report, unanswered: None }
    }

    fn call_redis(&mut self, env: &mut Env) {
        let letters = self.report.letters;
        let call = self.unanswered.take().unwrap_or_else(|| {
            self.calls += 1;
            let demand = match env.rng.u8(..10) {
                _ if self.chains.len() > 3 => Demand::default(),
                0 if !letters => {
                    Demand { chains: 1, probe: Some(env.rng.f64()), ..Demand::default() }
                }
                _ => Demand {
                    chains: env.rng.usize(1..6),
                    messages: env.rng.usize(..8),
                    takes_suspect: self.chains.is_empty(),
                    probe: None,
                },
            };
            let report =
                std::mem::replace(&mut self.report, Report { letters, ..Report::default() });
            WorkerCall { session: self.session, number: self.calls, report, demand }
        });
        let claims = match env.redis.exchange(&call, env.now) {
            WorkerReply::Refused => return *self = Self::new(env, letters),
            WorkerReply::Repeated(claims) => claims,
            WorkerReply::Accepted(claims) => {
                env.promises.reported(&call.report);
                for (claim, order) in &claims {
                    env.promises.claimed(claim, *order, &env.kafka, &env.redis);
                }
                claims.into_iter().map(|(claim, _)| claim).collect()
            }
        };
        env.heard_at.insert(self.session, env.step);
        if env.loses_reply() {
            self.unanswered = Some(call);
        } else {
            claims.iter().for_each(|claim| self.accept(claim));
        }
    }

    fn accept(&mut self, claim: &Run) {
        for chain in claim.entries.chunk_by(|_, next| next.follows) {
            let job = |entry: &RunEntry| (claim.message(entry), claim.payload(entry), *entry);
            self.chains.push(chain.iter().map(job).collect());
        }
    }

    fn work(&mut self, env: &mut Env) {
        let mut chain = self.chains.swap_remove(env.rng.usize(..self.chains.len()));
        let (message, id, entry) = chain.pop_front().expect("no chain is empty");
        let Some(outcome) = self.handle(env, message, id, entry) else {
            return *self = Self::new(env, false);
        };
        let kept = match outcome {
            Outcome::Done if env.one_in(20) => env.rng.usize(..=chain.len()),
            Outcome::Done => chain.len(),
            _ => 0,
        };
        self.report.starts.push((message, env.now));
        self.report.push_timed(message, outcome, env.rng.u32(..200_000));
        self.report.handled += 1;
        chain.drain(kept..).for_each(|(message, ..)| self.report.push(message, Outcome::Returned));
        self.chains.extend((kept > 0).then_some(chain));
    }

    /// Whether a real worker would still start this message. It stops when its lease ends, and
    /// the prioritizer waits for that before it gives the message's key to another.
    fn holds_claim(&self, env: &Env, message: MessageRef) -> bool {
        let answered = self.calls - u64::from(self.unanswered.is_some());
        env.redis.sessions.get(&self.session).is_some_and(|stored| stored.calls >= answered)
            && env.promises.is_current(message, &env.redis)
    }

    /// `None` if the message kills the worker.
    fn handle(
        &self,
        env: &mut Env,
        message: MessageRef,
        id: PayloadId,
        entry: RunEntry,
    ) -> Option<Outcome> {
        let Some(payloads) = env.redis.payload(id) else {
            if env.redis.payload(PayloadId { revision: id.revision + 1, ..id }).is_some() {
                env.promises.seen.insert("a claim named a batch's old revision");
            }
            return Some(Outcome::Missing { revision: id.revision });
        };
        let (partition, offset) = env.promises.source(message);
        let (record, address) =
            (env.kafka[partition].records[&offset], (partition.clone(), offset));
        let payload = &payloads[entry.start as usize..][..entry.bytes as usize];
        assert!(
            payload == record.payload(offset),
            "the run's entry for {address:?} names other bytes"
        );

        let delivery = env.settings.delivery;
        let after = env.rng.bool().then(|| Duration::from_millis(env.rng.u64(..1_500)));
        let error = "é".repeat(env.rng.usize(..200));
        // Under at-most-once the commit alone must prevent a repeat, whatever a stale worker does.
        if delivery != Delivery::AtMostOnce && !self.holds_claim(env, message) {
            return Some(Outcome::Cancelled);
        } else if env.one_in(30) {
            return Some(Outcome::Busy { after, error });
        } else if self.report.letters {
            env.effects.write_dead_letter(address, delivery);
            return Some(Outcome::Done);
        } else if delivery == Delivery::ExactlyOnce && env.effects.has_receipt(&address) {
            env.promises.seen.insert("a receipt prevented a repeat");
            return Some(Outcome::Done);
        } else if entry.attempt == RunEntry::RECEIPT_CHECK {
            env.promises.seen.insert("a receipt was looked for and not found");
            return Some(Outcome::Reject { error });
        }
        let outcome = match record.nature {
            _ if env.calm => Some(Outcome::Done),
            _ if env.one_in(30) => return Some(Outcome::Returned),
            _ if env.one_in(60) => return Some(Outcome::Unreached { error }),
            Nature::Killer => None,
            Nature::Bad if env.one_in(3) => Some(Outcome::Reject { error }),
            Nature::Bad => Some(Outcome::Retry { after, error }),
            Nature::Flaky if env.one_in(2) => Some(Outcome::Retry { after, error }),
            Nature::Good | Nature::Flaky => Some(Outcome::Done),
        };
        // A call that fails or kills its worker may have had its effect all the same.
        if outcome == Some(Outcome::Done) || env.one_in(4) {
            env.effects.apply(address, record.key, delivery);
        }
        outcome
    }
}

impl Process for Worker {
    fn step(&mut self, env: &mut Env) {
        if self.chains.is_empty() || env.rng.u8(..3) == 0 {
            self.call_redis(env);
        } else {
            self.work(env);
        }
    }
}
