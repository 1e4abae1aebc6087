//! The process's limit on open files, which many calls at once would otherwise run into.

use offramp_config::{Error, Handler, Queue};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// For the connections to Kafka and Redis, and all else.
const OTHER_FILES: u64 = 128;

/// Refuses a number of processes that cannot all be started. They would leave no file for Redis.
pub(super) fn check(queue: &Queue) -> Result<(), Error> {
    let needed = for_calls(queue) + OTHER_FILES;
    match (&queue.handler, getrlimit(Resource::Nofile).maximum) {
        (Handler::Exec(_) | Handler::Pipe(_), Some(limit)) if limit < needed => {
            Err(Error::new(format!(
                "queues.{}.concurrency: {} processes need about {needed} open files, and the hard limit \
             is {limit}; raise it with ulimit -Hn or LimitNOFILE, or lower concurrency",
                queue.name, queue.concurrency
            )))
        }
        _ => Ok(()),
    }
}

/// Adds the queue's needs to the soft limit, and no more, since handlers inherit it.
pub(super) fn raise_limit(queue: &Queue) {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let current = current.map(|soft| (soft + for_calls(queue)).min(maximum.unwrap_or(u64::MAX)));
    // If that fails, a call that finds no file waits, and spends no attempt.
    let _ = setrlimit(Resource::Nofile, Rlimit { current, maximum });
}

fn for_calls(queue: &Queue) -> u64 {
    let each = match queue.handler {
        Handler::Exec(_) => 5,
        Handler::Pipe(_) => 6,
        // A call that has timed out keeps its connection for a while.
        Handler::Http(_) => 2,
        Handler::Postgres(_) => 1,
        Handler::Noop(_) | Handler::Rust => 0,
    };
    each * queue.concurrency as u64
}
