//! Lets the messages of a call share a transaction, without sharing each other's failures.
//!
//! A message that fails is taken out, and the others run again without it. One that is slow goes
//! back and gets a call of its own. Transactions that meet in the same rows take turns.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use futures_util::future::try_join4;
use offramp_config::Queue;
use offramp_core::{Delivery, Outcome};
use tokio::time::{Instant, sleep, timeout};

use super::Effect;
use super::fault::{Fault, Kind, explain, is_name_taken};
use super::floors::Keeper;
use super::pool::{Connection, Loan, Pool, begin};
use super::receipts::{Finding, Key};
use crate::{Message, engine};

const BATCH: usize = 256;
/// A call is sized to take this long, and its transaction is given up after ten times as long.
const CALL_TIME: Duration = Duration::from_millis(100);
/// How long transactions take turns after two have met. Then they try side by side again.
const TURNS: Duration = Duration::from_secs(30);
const MAX_SLOW: usize = 4096;
/// Keeps the messages of a moved partition from spinning while its floor is looked at.
const MOVED_PAUSE: Duration = Duration::from_millis(100);

/// What a worker's slots have in common.
pub(super) struct Shared {
    pool: Arc<Pool>,
    floors: Option<Keeper>,
    at_most_once: bool,
    call_time: Duration,
    /// The advisory lock by which all workers of the group take turns.
    turn: i64,
    lessons: Mutex<Lessons>,
}

struct Lessons {
    turns_until: Instant,
    /// The ids of messages that have held a transaction up.
    slow: HashSet<String>,
}

pub(crate) struct Transactions<E> {
    shared: Arc<Shared>,
    effect: E,
    /// Kept here so that a call that is dropped can be interrupted.
    loan: Option<Loan>,
}

/// The messages of one transaction.
struct Group<'a> {
    messages: Vec<(&'a Message, &'a Key)>,
    /// Other messages wait for this transaction.
    has_company: bool,
    takes_turn: bool,
}

/// How a transaction ended. Only `Committed`, and perhaps `Unknown`, has left anything behind.
enum End {
    Committed,
    /// Not every message may run.
    Found(Vec<Finding>),
    /// For a reason that is no message's fault.
    Unavailable(String),
    /// In the effect of this message, or after the last.
    Failed(Option<usize>, Fault),
    /// Its statement's name was taken, so it is tried again.
    NameTaken,
    /// The commit's answer was lost.
    Unknown(String),
    /// It took too long for a shared one, at this message if it got to any.
    Slow(Option<usize>),
}

impl End {
    fn before_effects(error: tokio_postgres::Error) -> Self {
        let (is_name_taken, text) = (is_name_taken(&error), explain(&error));
        match Fault::from(error).kind {
            _ if is_name_taken => Self::NameTaken,
            // Preparing waits for the tables' locks, as running does.
            Kind::Contended => Self::Slow(None),
            _ => Self::Unavailable(text),
        }
    }
}

impl Shared {
    pub fn new(queue: &Queue, pool: Arc<Pool>, floors: Option<Keeper>) -> Self {
        Self {
            pool,
            floors,
            at_most_once: queue.delivery == Delivery::AtMostOnce,
            call_time: CALL_TIME.min(queue.timeout / 40),
            turn: queue
                .group
                .bytes()
                .fold(0, |hash, byte| (hash * 257 + i64::from(byte)) % (1 << 53)),
            lessons: Mutex::new(Lessons { turns_until: Instant::now(), slow: HashSet::new() }),
        }
    }

    fn patience(&self) -> Duration {
        self.call_time * 10
    }

    /// Gives `None` when others have waited long enough for the work.
    async fn with_patience<T>(
        &self,
        group: &Group<'_>,
        work: impl Future<Output = T>,
    ) -> Option<T> {
        match group.has_company {
            true => timeout(self.patience(), work).await.ok(),
            false => Some(work.await),
        }
    }

    fn note_slow(&self, message: &Message) {
        let slow = &mut self.lessons().slow;
        if slow.len() >= MAX_SLOW {
            slow.clear();
        }
        slow.insert(message.id());
    }

    fn lessons(&self) -> MutexGuard<'_, Lessons> {
        self.lessons.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<E: Effect> engine::Handler for Transactions<E> {
    fn batch(&self) -> usize {
        // Another's failure would have the function called twice for a message.
        if self.shared.at_most_once && !E::IS_ALL_SQL { 1 } else { BATCH }
    }

    fn call_time(&self) -> Option<Duration> {
        Some(self.shared.call_time)
    }

    fn narrow(&self, messages: &[Message]) -> Option<Range<usize>> {
        let slow = &self.shared.lessons().slow;
        if slow.is_empty() {
            return None;
        }
        messages.iter().position(|message| slow.contains(&message.id())).map(|n| n..n + 1)
    }

    async fn call(&mut self, messages: &[Message], outcomes: &mut Vec<Outcome>) {
        outcomes.resize(messages.len(), Outcome::Returned);
        let keys: Vec<_> = messages.iter().map(|message| Key::of(&message.id())).collect();
        let (mut groups, began) = (plan(messages, &keys), Instant::now());
        let mut is_moved = false;
        while let Some(numbers) = groups.pop() {
            if numbers.is_empty() {
                continue;
            }
            let has_company = messages.len() > 1;
            let group = Group {
                messages: numbers.iter().map(|&n| (&messages[n], &keys[n])).collect(),
                has_company,
                takes_turn: has_company && Instant::now() < self.shared.lessons().turns_until,
            };
            let mut settle_all =
                |outcome: Outcome| numbers.iter().for_each(|&n| outcomes[n] = outcome.clone());
            match self.transact(&group).await {
                End::Committed if messages[numbers[0]].is_given_up() => {
                    settle_all(Outcome::Reject { error: "it has no receipt".into() })
                }
                End::Committed => settle_all(Outcome::Done),
                End::Found(findings) => {
                    is_moved |= findings.contains(&Finding::Moved);
                    groups.push(sift(&numbers, findings, outcomes));
                }
                End::Unknown(_) if self.shared.at_most_once => settle_all(Outcome::Cancelled),
                End::Unknown(error) => settle_all(Outcome::Busy { after: None, error }),
                End::Unavailable(error) => settle_all(Outcome::Unreached { error }),
                End::NameTaken => groups.push(numbers),
                End::Slow(Some(at)) => self.shared.note_slow(&messages[numbers[at]]),
                End::Slow(None) => {}
                End::Failed(culprit, fault) if fault.kind == Kind::Contended && has_company => {
                    self.shared.lessons().turns_until = Instant::now() + TURNS;
                    match culprit.filter(|_| group.takes_turn) {
                        // It was not one of ours that was in the way.
                        Some(at) => {
                            self.shared.note_slow(&messages[numbers[at]]);
                            groups.extend(around(&numbers, at));
                        }
                        None => groups.push(numbers),
                    }
                }
                End::Failed(_, fault) if numbers.len() == 1 => settle_all(fault.outcome),
                End::Failed(Some(at), fault) if fault.kind != Kind::Aborted => {
                    outcomes[numbers[at]] = fault.outcome;
                    groups.extend(around(&numbers, at));
                }
                End::Failed(..) => groups.extend(halves(&numbers)),
            }
            // Those that are done must not wait for the rest, which goes back.
            if began.elapsed() >= self.shared.patience() {
                break;
            }
        }
        if let ([message], [Outcome::Done | Outcome::Reject { .. }]) = (messages, &outcomes[..]) {
            self.shared.lessons().slow.remove(&message.id());
        }
        if is_moved && let Some(floors) = &self.shared.floors {
            floors.wake();
            sleep(MOVED_PAUSE).await;
        }
    }

    async fn abandon(&mut self) {
        if let Some(loan) = self.loan.take() {
            self.shared.pool.interrupt(loan).await;
        }
    }
}

impl<E: Effect> Transactions<E> {
    pub(super) fn new(shared: Arc<Shared>, effect: E) -> Self {
        Self { shared, effect, loan: None }
    }

    async fn transact(&mut self, group: &Group<'_>) -> End {
        let loan = match self.shared.pool.borrow().await {
            Ok(loan) => self.loan.insert(loan),
            Err(error) => return End::Unavailable(error),
        };
        let end = transact(&self.shared, &mut self.effect, &mut loan.connection, group).await;
        let loan = self.loan.take().expect("it was just borrowed");
        match &end {
            End::Slow(_) => self.shared.pool.interrupt(loan).await,
            End::Unavailable(_) | End::Unknown(_) => drop(loan),
            End::Failed(_, Fault { kind: Kind::Lost, .. }) => drop(loan),
            End::Failed(_, Fault { kind: Kind::Outdated, .. }) => self.shared.pool.start_over(loan),
            _ => self.shared.pool.give_back(loan),
        }
        end
    }
}

/// Dropping the transaction sends its rollback, ahead of whatever uses the connection next.
async fn transact<E: Effect>(
    shared: &Shared,
    effect: &mut E,
    connection: &mut Connection,
    group: &Group<'_>,
) -> End {
    let Connection { client, is_committing, .. } = connection;
    let transaction = match begin(client).await {
        Ok(transaction) => transaction,
        Err(error) => return End::Unavailable(explain(&error)),
    };
    let (mut applied, mut is_applying) = (0, false);
    let work = async {
        let receipts = async {
            match &shared.pool.setup.tables {
                Some(receipts) => receipts.take(&transaction, &group.messages).await,
                None => Ok(Vec::new()),
            }
        };
        let company = async {
            if !group.has_company {
                return Ok(());
            }
            // Sooner than PostgreSQL would look for a deadlock.
            let mut sql =
                format!("SET LOCAL lock_timeout = {}", 1 + shared.patience().as_millis() / 4);
            if group.takes_turn {
                sql = format!("SELECT pg_advisory_xact_lock({}); {sql}", shared.turn);
            }
            transaction.batch_execute(&sql).await
        };
        let settings = transaction.batch_execute(&shared.pool.settings);
        let messages: Vec<_> = group.messages.iter().map(|(message, _)| *message).collect();
        let statement = async {
            match messages[0].is_given_up() {
                true => Ok(None),
                false => shared.pool.setup.prepare_statement(&transaction).await,
            }
        };
        let (_, findings, _, statement) =
            try_join4(settings, receipts, company, statement).await.map_err(End::before_effects)?;
        if findings.iter().any(|finding| *finding != Finding::Ours) {
            return Err(End::Found(findings));
        }
        if messages[0].is_given_up() {
            return Ok(());
        }
        is_applying = true;
        let result = effect.apply(&transaction, statement.as_ref(), &messages, &mut applied).await;
        result.map_err(|fault| End::Failed((applied < messages.len()).then_some(applied), fault))
    };
    match shared.with_patience(group, work).await {
        Some(Ok(())) => {}
        Some(Err(end)) => return end,
        None => {
            return End::Slow((is_applying && applied < group.messages.len()).then_some(applied));
        }
    }
    *is_committing = true;
    let committed = transaction.commit().await;
    *is_committing = false;
    match committed.map_err(Fault::from) {
        Ok(()) => End::Committed,
        Err(fault) if fault.kind == Kind::Lost => End::Unknown(fault.text().to_owned()),
        Err(fault) => End::Failed(None, fault),
    }
}

/// The first transactions, the last of which runs first: the messages that are to run, and those
/// whose receipts are only looked for.
fn plan(messages: &[Message], keys: &[Key]) -> Vec<Vec<usize>> {
    // A letter that was redriven twice must meet its own receipt in a later transaction.
    let mut seen = HashSet::with_capacity(keys.len());
    let (given_up, mut open): (Vec<_>, Vec<_>) = (0..messages.len())
        .filter(|&n| seen.insert(&keys[n]))
        .partition(|&n| messages[n].is_given_up());
    // Where keys name rows, every transaction then locks them in the same order.
    open.sort_by_cached_key(|&n| messages[n].key());
    vec![open, given_up]
}

/// Settles the messages that may not run, and gives the others.
fn sift(numbers: &[usize], findings: Vec<Finding>, outcomes: &mut [Outcome]) -> Vec<usize> {
    let mut ours = Vec::new();
    for (&n, finding) in numbers.iter().zip(findings) {
        match finding {
            Finding::Ours => ours.push(n),
            Finding::Finished => outcomes[n] = Outcome::Done,
            Finding::Dead => {
                let error = "it was given up before, and runs only if its dead letter is redriven";
                outcomes[n] = Outcome::Reject { error: error.into() };
            }
            Finding::Moved => {}
        }
    }
    ours
}

/// What is left without one message. Halving the untried keeps many failures cheap.
fn around(numbers: &[usize], at: usize) -> [Vec<usize>; 3] {
    let [last, next] = halves(&numbers[at + 1..]);
    [last, next, numbers[..at].to_vec()]
}

fn halves(numbers: &[usize]) -> [Vec<usize>; 2] {
    let (first, second) = numbers.split_at(numbers.len() / 2);
    [second.to_vec(), first.to_vec()]
}
