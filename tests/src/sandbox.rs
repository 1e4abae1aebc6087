//! The folders, ports and names of one run, and the cleaning up after it.

use std::fs::{self, Permissions};
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::{LazyLock, Mutex};

/// Destructors do not run for statics, after Ctrl-C or after `kill -9`. But however this process
/// ends, the janitor's standard input closes, and it ends the process groups that are still listed.
const JANITOR: &str = r#"
read -r _
for group in $(ls "$1/groups"); do kill -s KILL -- "-$group"; done
rm -rf "$1" || { sleep 1; rm -rf "$1"; }
"#;

struct Sandbox {
    root: PathBuf,
    _janitor: Child,
}

static SANDBOX: LazyLock<Sandbox> = LazyLock::new(|| {
    let root = tempfile::Builder::new().prefix("offramp-test-").tempdir().unwrap().keep();
    // Under root, PostgreSQL runs as another user.
    fs::set_permissions(&root, Permissions::from_mode(0o711)).unwrap();
    fs::create_dir(root.join("groups")).unwrap();
    let janitor = Command::new("sh")
        .args(["-c", JANITOR, "janitor"])
        .arg(&root)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .process_group(0)
        .spawn()
        .expect("sh starts");
    Sandbox { root, _janitor: janitor }
});

/// The file whose presence has a process group ended with this run.
pub(crate) fn group_marker(group: u32) -> PathBuf {
    SANDBOX.root.join("groups").join(group.to_string())
}

/// A new, empty folder that is deleted when the run ends.
pub fn scratch_dir(name: &str) -> PathBuf {
    let dir = SANDBOX.root.join(unique(name));
    fs::create_dir(&dir).unwrap();
    dir
}

/// A name that no other test has, nor an earlier run on the same broker.
pub fn unique(prefix: &str) -> String {
    format!("{prefix}-{:010x}", fastrand::u64(..1 << 40))
}

/// A loopback port that stays ours for the whole run, also while its server is down.
pub fn free_port() -> u16 {
    // Holding the UDP port of the same number keeps other tests and other runs off it.
    static RESERVED: Mutex<Vec<UdpSocket>> = Mutex::new(Vec::new());
    loop {
        // Below the range from which the kernel numbers outgoing connections.
        let port = fastrand::u16(20_000..32_000);
        if let Ok(reservation) = UdpSocket::bind((Ipv4Addr::LOCALHOST, port))
            && is_unused(port)
        {
            RESERVED.lock().unwrap().push(reservation);
            return port;
        }
    }
}

/// Binds without listening: a child that another thread forks meanwhile holds the socket for a
/// moment, and only a listening one would keep the server from its port.
fn is_unused(port: u16) -> bool {
    let socket = tokio::net::TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok()
}

/// Listens on a port from [`free_port`], ready to be handed to tokio.
pub(crate) fn listen(port: u16) -> TcpListener {
    let listener = crate::wait::some("the port to be free again", || {
        TcpListener::bind((Ipv4Addr::LOCALHOST, port)).ok()
    });
    listener.set_nonblocking(true).unwrap();
    listener
}
