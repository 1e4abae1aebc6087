//! The part of the diagnosis that says what an upgrade from version 0.1.0 is waiting for.

use std::collections::BTreeMap;

use offramp_protocol::{Code, Problem};
use offramp_store::{Overview, Upgrade};

pub(crate) fn problem(redis: &Overview) -> Option<Problem> {
    let Upgrade { is_format_1, old_processes } = &redis.upgrade;
    let mut services = BTreeMap::<_, Vec<_>>::new();
    for process in old_processes {
        services.entry(&process.name).or_default().push(&*process.service);
    }
    let names = services.iter().map(|(name, services)| format!("{name} ({})", services.join(", ")));
    let names = Vec::from_iter(names).join(", ");
    let (message, remedy) = match (is_format_1, names.is_empty()) {
        (false, true) => return None,
        (true, true) => (
            "the queue is stored as version 0.1.0 left it".to_owned(),
            "start this version's services, which upgrade it; there is no way back",
        ),
        (true, false) => (
            format!(
                "this version's processes wait until the committer of version 0.1.0 has stopped and \
                 its workers have finished their calls; that version runs as {names}"
            ),
            "replace those processes, in any order, and build Rust workers again with this version",
        ),
        (false, false) => (
            format!(
                "the queue is upgraded, so these processes of version 0.1.0 do no more work, and an \
                 ingestor among them holds up its partitions: {names}"
            ),
            "stop them, and build Rust workers again with this version",
        ),
    };
    Some(Problem::new(Code::UpgradeWaiting, redis.now, message, remedy))
}
