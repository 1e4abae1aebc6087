//! Many services in one process, started and stopped in the order that spares repeats.

use std::sync::Arc;
use std::time::Duration;

use offramp_config::{Error, Handler, Queue};
use offramp_runtime::{CancellationToken, Context, Service, Tasks};
use offramp_store::Store;
use tokio::time::sleep;

/// Services that stop together. Each stage runs until the one before it has ended.
struct Stage {
    cx: Context,
    tasks: Tasks,
}

/// Workers and ingestors, then prioritizers, which take in the last outcomes, then committers,
/// which commit them.
pub struct Fleet([Stage; 3]);

impl Fleet {
    /// Starts the services of `only`, or else all that the configuration calls for.
    pub fn start(cx: &Context, queues: &[Arc<Queue>], only: &[Service]) -> Result<Self, Error> {
        let wanted = |service| only.is_empty() || only.contains(&service);
        let stage = |stop| Stage { cx: cx.with_stop(stop), tasks: Tasks::new(cx.stop.clone()) };
        let mut stages =
            [cx.stop.clone(), CancellationToken::new(), CancellationToken::new()].map(stage);
        let [first, second, third] = &mut stages;
        for queue in queues {
            let has_worker = !matches!(queue.handler, Handler::Rust) || only == [Service::Worker];
            if wanted(Service::Worker) && has_worker {
                offramp_worker::check(queue)?;
                let checks_first = wanted(Service::Committer);
                first.tasks.spawn_queue(
                    Service::Worker,
                    &first.cx,
                    queue,
                    |cx, queue| async move {
                        if checks_first && !await_check(&cx, &queue).await? {
                            return Ok(());
                        }
                        offramp_worker::serve(cx, queue).await
                    },
                );
            }
            if wanted(Service::Ingestor) {
                first.tasks.spawn_queue(Service::Ingestor, &first.cx, queue, offramp_ingestor::run);
            }
            if wanted(Service::Prioritizer) {
                second.tasks.spawn_queue(
                    Service::Prioritizer,
                    &second.cx,
                    queue,
                    offramp_prioritizer::run,
                );
            }
            if wanted(Service::Committer) {
                third.tasks.spawn_queue(
                    Service::Committer,
                    &third.cx,
                    queue,
                    offramp_committer::run,
                );
            }
        }
        // Last to stop, so that an operator can watch the rest finish.
        if wanted(Service::Console) {
            let is_asked_for = !only.is_empty();
            let console = offramp_console::run(third.cx.clone(), queues.to_vec(), is_asked_for);
            third.tasks.spawn("console", console);
        }
        Ok(Self(stages))
    }

    /// Waits until the process is told to stop, or a service fails, and everything has ended.
    pub async fn join(self) -> anyhow::Result<()> {
        self.0[0].cx.stop.cancelled().await;
        let mut result = Ok(());
        for Stage { cx, tasks } in self.0 {
            cx.stop.cancel();
            result = result.and(tasks.join().await);
        }
        result
    }
}

/// Waits until a committer has looked at Kafka, so that an offset that was moved while Offramp was
/// stopped takes effect before any work starts. False if the process is stopped first.
async fn await_check(cx: &Context, queue: &Queue) -> Result<bool, Error> {
    let store = Store::new(&cx.config.redis, queue)?;
    let (redis, began) = (cx.health.watch(store.name()), tokio::time::Instant::now());
    let checked = async {
        let mut pause = Duration::from_millis(2);
        // Redis's clock is known only once it has answered, so the start is counted back from it.
        let is_recent =
            |checked| store.now().since(checked) <= began.elapsed() + Duration::from_millis(2);
        while !redis.observe(store.vitals().await).is_some_and(|vitals| is_recent(vitals.checked)) {
            sleep(pause).await;
            pause = (pause + pause / 4).min(Duration::from_millis(200));
        }
    };
    Ok(cx.stop.run_until_cancelled(checked).await.is_some())
}
