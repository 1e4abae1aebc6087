//! Starts and stops the demo's own Redis, NATS and `offramp run`, in a temporary folder.

use std::fs::{self, File};
use std::net::{SocketAddr, TcpListener};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context as _, anyhow};
use futures_util::future::{FutureExt, select_all};
use offramp_runtime::BoundChild;
use tempfile::TempDir;
use tokio::net::TcpStream;
use tokio::process::Command;
use tokio::time::sleep;

const GRACE: Duration = Duration::from_secs(4);
const LOG_LINES: usize = 10;

pub struct Programs {
    redis: PathBuf,
    nats: PathBuf,
}

pub fn find_programs() -> anyhow::Result<Programs> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let find = |name: &str| {
        // Debian keeps nats-server in sbin, which only root has on its PATH.
        let folders = std::env::split_paths(&path).chain(["/usr/sbin".into()]);
        folders.map(|folder| folder.join(name)).find(|file| file.is_file()).with_context(|| {
            format!(
                "the demo starts its own {name}, which is not installed; use `./run demo`, \
                 `apt install redis-server nats-server` or `brew install redis nats-server`"
            )
        })
    };
    Ok(Programs { redis: find("redis-server")?, nats: find("nats-server")? })
}

pub struct Addresses {
    pub redis: SocketAddr,
    pub nats: SocketAddr,
    pub console: SocketAddr,
}

impl Addresses {
    /// Free ports, so that the demo never meets servers that are already running.
    pub fn choose() -> anyhow::Result<Self> {
        let bind = || TcpListener::bind("127.0.0.1:0").context("cannot listen on loopback");
        let (redis, nats, console) = (bind()?, bind()?, bind()?);
        Ok(Self {
            redis: redis.local_addr()?,
            nats: nats.local_addr()?,
            console: console.local_addr()?,
        })
    }
}

pub struct DemoProcesses {
    /// In the order of their starts.
    running: Vec<(&'static str, BoundChild)>,
    folder: TempDir,
}

impl DemoProcesses {
    pub fn new(settings: &str) -> anyhow::Result<Self> {
        let folder = (tempfile::Builder::new().prefix("offramp-demo-").tempdir())
            .context("cannot make a temporary folder; check TMPDIR")?;
        let servers = Self { running: Vec::new(), folder };
        fs::write(servers.file(), settings)?;
        Ok(servers)
    }

    /// The path of the configuration file.
    pub fn file(&self) -> PathBuf {
        self.folder.path().join("offramp.toml")
    }

    pub async fn start(&mut self, programs: &Programs, at: &Addresses) -> anyhow::Result<()> {
        let mut redis = Command::new(&programs.redis);
        redis.args(["--bind", "127.0.0.1", "--save", "", "--port", &at.redis.port().to_string()]);
        self.spawn("redis-server", &mut redis)?;
        let mut nats = Command::new(&programs.nats);
        nats.args(["--addr", "127.0.0.1", "--port", &at.nats.port().to_string()]);
        self.spawn("nats-server", &mut nats)?;
        let listening = async {
            for address in [at.redis, at.nats] {
                while TcpStream::connect(address).await.is_err() {
                    sleep(Duration::from_millis(10)).await;
                }
            }
        };
        tokio::select! {
            () = listening => {}
            failure = self.failure() => return Err(failure),
        }

        let mut offramp = Command::new(std::env::current_exe()?);
        // The user's own settings would point the demo at real servers, or send its calls away.
        for (name, _) in std::env::vars_os() {
            let text = name.to_string_lossy().to_uppercase();
            if text.starts_with("OFFRAMP_") || text.ends_with("_PROXY") {
                offramp.env_remove(name);
            }
        }
        self.spawn("offramp", offramp.arg("run"))
    }

    fn spawn(&mut self, name: &'static str, command: &mut Command) -> anyhow::Result<()> {
        let log = File::create(log_file(self.folder.path(), name))?;
        command.current_dir(self.folder.path()).stdout(log.try_clone()?).stderr(log);
        let child = BoundChild::spawn(command).with_context(|| format!("cannot start {name}"))?;
        self.running.push((name, child));
        Ok(())
    }

    /// Waits until one of the processes ends, and returns an error that quotes its log.
    pub async fn failure(&mut self) -> anyhow::Error {
        let waits = self.running.iter_mut().map(|(_, child)| child.wait().boxed());
        let (status, which, _) = select_all(waits).await;
        let status = status.map_or_else(|error| error.to_string(), |status| status.to_string());
        let name = self.running[which].0;
        self.error_with_log(name, &format!("has ended with {status}"))
    }

    /// An error that quotes the end of a log, since the log is about to be removed.
    pub fn error_with_log(&self, name: &str, problem: &str) -> anyhow::Error {
        let log = fs::read_to_string(log_file(self.folder.path(), name)).unwrap_or_default();
        let lines: Vec<_> = log.lines().collect();
        let last = lines[lines.len().saturating_sub(LOG_LINES)..].join("\n");
        anyhow!("the demo's {name} {problem}; its log ends:\n{last}")
    }

    /// Stops the processes in reverse order, since Offramp needs the servers to stop cleanly.
    pub async fn stop(self) -> anyhow::Result<()> {
        for (_, child) in self.running.into_iter().rev() {
            child.stop(GRACE).await;
        }
        self.folder.close().context("cannot remove the demo's folder")
    }
}

fn log_file(folder: &Path, name: &str) -> PathBuf {
    folder.join(format!("{name}.log"))
}
