//! The part of the diagnosis that explains why workers are idle although messages wait: key order
//! holds the messages back, or Redis has yet to be checked after a restart.

use offramp_config::Queue;
use offramp_core::{Order, count};
use offramp_protocol::status::QueueStatus;
use offramp_protocol::{Code, Problem};
use offramp_store::Overview;

use crate::roughly;

pub(crate) fn find(queue: &Queue, redis: &Overview, status: &QueueStatus) -> Option<Problem> {
    settling(queue, redis).or_else(|| few_keys(queue, redis, status))
}

fn settling(queue: &Queue, redis: &Overview) -> Option<Problem> {
    if redis.live.awaits_check {
        let message = "Redis has restarted or failed over and may hold an older state, so nothing \
            runs until the committer has checked it against Kafka";
        let remedy = "wait a moment; the committer must be running, and reach Kafka";
        return Some(Problem::new(Code::Settling, redis.now, message, remedy));
    }
    let call = redis.unsettled.iter().max_by_key(|call| (call.of.is_none(), call.since))?;
    let left = roughly(queue.settling().deadline(call).since(redis.now));
    let message = match call.of {
        None => format!(
            "calls may still be open from before Redis lost its state, so ordered messages wait \
             for up to {left}"
        ),
        Some(_) => format!(
            "the end of {} of the handler's calls is unknown, so their keys wait for up to {left}",
            count(redis.unsettled.len() as u64)
        ),
    };
    let remedy =
        format!("wait; queues.{}.settle says how long such a call keeps its key", queue.name);
    Some(Problem::new(Code::Settling, call.since, message, remedy))
}

/// Reports that workers have free slots, while enough messages to fill them wait behind earlier
/// messages of their keys.
fn few_keys(queue: &Queue, redis: &Overview, status: &QueueStatus) -> Option<Problem> {
    let slots: u64 = redis.processes.iter().filter_map(|process| process.slots).sum();
    let keys = status.ready + status.running;
    let is_rate_limited = queue.rate_limit.is_some() && redis.live.next_start >= redis.now;
    if keys == 0 || keys >= slots || status.blocked < slots || status.paused || is_rate_limited {
        return None;
    }
    // The free slots may then be due to the tenants' limits.
    if status.tenants.iter().any(|tenant| tenant.waiting > 0 && tenant.held_back.is_some()) {
        return None;
    }
    let (what, finer) = match queue.order {
        Order::Partition => ("partitions", "order = \"key\""),
        _ => ("keys", "more distinct keys"),
    };
    let message = format!(
        "{what} limit the rate: only {} of {} slots have work, while {} messages wait their turn",
        count(keys),
        count(slots),
        count(status.blocked)
    );
    let remedy = format!(
        "more workers will not help; use {finer}, or set queues.{}.order = \"none\" if the order \
         does not matter",
        queue.name
    );
    Some(Problem::new(Code::FewKeys, redis.now, message, remedy))
}
