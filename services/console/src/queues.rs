//! The queues on show, each surveyed only when someone asks, and once for all who do.

use std::sync::Arc;
use std::time::Duration;

use offramp_admin::{Admin, Checkup};
use offramp_config::{Config, Queue};
use offramp_kafka::Cluster;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::failure::Failure;

/// A little less than the dashboard's second, so that a lone viewer never gets a checkup twice.
const FRESH_FOR: Duration = Duration::from_millis(750);

pub(crate) struct Queues {
    pub all: Vec<Watched>,
    pub trace_url: Option<String>,
}

pub(crate) struct Watched {
    pub admin: Admin,
    latest: Mutex<Option<(Instant, Arc<Checkup>)>>,
}

impl Queues {
    pub fn new(config: &Config, queues: &[Arc<Queue>]) -> anyhow::Result<Self> {
        let cluster = Cluster::new(&config.kafka)?;
        let watch = |queue| {
            Admin::new(config, queue, &cluster).map(|admin| Watched { admin, latest: None.into() })
        };
        let all = queues.iter().map(watch).collect::<Result<_, _>>()?;
        Ok(Self { all, trace_url: config.console.trace_url.clone() })
    }

    pub fn get(&self, name: &str) -> Result<&Watched, Failure> {
        let found = self.all.iter().find(|of| of.admin.queue.name.eq_ignore_ascii_case(name));
        // The other names are not listed, since `/api/scale` answers without the token.
        found.ok_or_else(|| {
            Failure::not_found(format!("no queue is named {name:?}; /api/status lists them"))
        })
    }
}

impl Watched {
    pub async fn checkup(&self) -> Arc<Checkup> {
        // Whoever comes during a survey waits here, and then finds it fresh.
        let mut latest = self.latest.lock().await;
        match &*latest {
            Some((made, checkup)) if made.elapsed() < FRESH_FOR => checkup.clone(),
            _ => {
                let checkup = Arc::new(self.admin.checkup().await);
                latest.insert((Instant::now(), checkup)).1.clone()
            }
        }
    }

    /// After an action, so that the next checkup shows its effect.
    pub async fn forget(&self) {
        *self.latest.lock().await = None;
    }
}
