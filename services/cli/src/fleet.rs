//! Many services in one process, started and stopped in the order that spares repeats.

use std::sync::Arc;
use std::time::Duration;

use offramp_config::{Error, Handler, Queue, Scaler};
use offramp_runtime::{CancellationToken, Context, Service, Tasks};
use offramp_scaler::Host;
use offramp_store::Store;
use tokio::time::sleep;

/// Services that stop together. Each stage runs until the one before it has ended.
struct Stage {
    cx: Context,
    tasks: Tasks,
}

/// Workers, ingestors and what scales them, then prioritizers, which take in the last outcomes,
/// then committers, which commit them.
pub struct Fleet([Stage; 3]);

impl Fleet {
    /// Starts the services of `only`, or else all that the configuration calls for.
    pub fn start(
        cx: &Context,
        queues: &[Arc<Queue>],
        only: &[Service],
        mut host: Host,
    ) -> Result<Self, Error> {
        let has_scaler = cx.config.scaler.is_some();
        let wanted = |service| match service {
            _ if !only.is_empty() => only.contains(&service),
            // Where there is a scaler, the workers are the scaler's.
            Service::Worker => !has_scaler,
            Service::Scaler => has_scaler,
            _ => true,
        };
        if wanted(Service::Scaler) {
            offramp_scaler::check(&cx.config)?;
        }
        host.residents = Service::ALL.into_iter().filter(|&service| wanted(service)).collect();
        let is_built_in = |queue: &Arc<Queue>| !matches!(queue.handler, Handler::Rust);
        // Where a worker is asked for and no queue has one, its check says why.
        let insists = only.contains(&Service::Worker) && !queues.iter().any(is_built_in);
        let starts_workers = wanted(Service::Worker)
            || wanted(Service::Scaler) && matches!(cx.config.scaler, Some(Scaler::Process));
        for queue in queues.iter().filter(|queue| starts_workers && (is_built_in(queue) || insists))
        {
            offramp_worker::check(queue)?;
        }
        let checks_first = wanted(Service::Committer);
        let stage = |stop| Stage { cx: cx.with_stop(stop), tasks: Tasks::new(cx.stop.clone()) };
        let mut stages =
            [cx.stop.clone(), CancellationToken::new(), CancellationToken::new()].map(stage);
        let [first, second, third] = &mut stages;
        for queue in queues {
            if wanted(Service::Worker) && is_built_in(queue) {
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
            if wanted(Service::Scaler) {
                let host = host.clone();
                first.tasks.spawn_queue(
                    Service::Scaler,
                    &first.cx,
                    queue,
                    |cx, queue| async move {
                        if checks_first && !await_check(&cx, &queue).await? {
                            return Ok(());
                        }
                        offramp_scaler::run(cx, queue, host).await
                    },
                );
            }
            if wanted(Service::LagMonitor) {
                first.tasks.spawn_queue(
                    Service::LagMonitor,
                    &first.cx,
                    queue,
                    offramp_lag_monitor::run,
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
        // The active committer may be another process's, and in a lull.
        redis.observe(store.request_commit().await);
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
