//! Pauses and resumes a queue, a topic or a partition, and reports pauses as problems in the
//! status.

use offramp_core::Scope;
use offramp_protocol::{Code, Problem};
use offramp_seek::{resolve_scope, unknown_scope};
use offramp_store::Overview;

use crate::{Admin, Error};

/// What a pause or a resume has come to.
#[derive(Clone, Debug)]
pub struct PauseResult {
    /// In its normalized form.
    pub scope: Scope,
    /// Kafka has the change too.
    pub is_saved: bool,
}

impl PauseResult {
    /// What the operator must be told if Kafka does not have the change.
    pub fn warning(&self) -> Option<&'static str> {
        (!self.is_saved).then_some(
            "Kafka does not have this change yet, so a loss of Redis would undo it; a committer \
             saves it as soon as one runs and reaches Kafka",
        )
    }
}

impl Admin {
    /// Pauses all or part of the queue, and waits a few seconds for Kafka to have that.
    pub async fn pause(&self, scope: &Scope) -> Result<PauseResult, Error> {
        let scope = self.name_server(resolve_scope(&self.queue, scope))?;
        self.identify_cluster().await;
        // A mistyped scope would silently pause nothing, so it is refused. But that check is
        // skipped if Kafka does not answer, because pausing must work then too.
        if !scope.is_whole()
            && !self.redis(self.store.all_cursors().await)?.keys().any(|open| scope.covers(open))
            && let Ok(catalog) = self.cluster.sources(&self.queue).await
            && !catalog.partitions.keys().any(|partition| scope.covers(partition))
        {
            return self.name_server(Err(unknown_scope(&self.queue, &scope)));
        }
        let history = self.redis(self.store.pause(&scope, true).await)?;
        Ok(PauseResult { scope, is_saved: self.redis(self.store.await_saved(&history).await)? })
    }

    /// Lifts every pause within the scope. Fails if a wider one still holds some of it.
    pub async fn resume(&self, scope: &Scope) -> Result<PauseResult, Error> {
        let scope = self.name_server(resolve_scope(&self.queue, scope))?;
        self.identify_cluster().await;
        let history = self.redis(self.store.pause(&scope, false).await)?;
        let is_saved = self.redis(self.store.await_saved(&history).await)?;
        let pauses = self.redis(self.store.pauses().await)?;
        let is_stopped =
            pauses.boundary.is_some() || self.redis(self.store.live_summary().await)?.paused;
        let wider = pauses.scopes.into_iter().find(|other| other.overlaps(&scope));
        match is_stopped.then(Scope::default).or(wider) {
            None => Ok(PauseResult { scope, is_saved }),
            Some(wider) => Err(Error::Refused(format!(
                "{scope} stays paused, because {wider} is; {}",
                resume_command(&self.queue.name, &wider)
            ))),
        }
    }
}

/// What `status` says of paused parts, and of a drain that has not ended.
pub(crate) fn problems(queue: &str, redis: &Overview) -> Vec<Problem> {
    let paused = |scope: &Scope| Problem {
        topic: scope.topic.clone(),
        partition: scope.partition,
        ..Problem::new(
            Code::Paused,
            redis.now,
            format!("{scope} is paused"),
            resume_command(queue, scope),
        )
    };
    let mut problems: Vec<_> = redis.pauses.scopes.iter().map(paused).collect();
    if redis.pauses.boundary.is_some() && !redis.live.paused {
        let message = "a drain has begun, so only messages that precede finished ones run";
        let remedy = format!("offramp drain {queue} to finish it, or offramp resume {queue}");
        problems.push(Problem::new(Code::Paused, redis.now, message, remedy));
    }
    problems
}

fn resume_command(queue: &str, scope: &Scope) -> String {
    let topic = scope.topic.as_ref().map(|topic| format!(" --topic {topic}"));
    let partition = scope.partition.map(|number| format!(" --partition {number}"));
    format!("offramp resume {queue}{}{}", topic.unwrap_or_default(), partition.unwrap_or_default())
}
