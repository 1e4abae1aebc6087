//! A private certificate authority, and certificates that it has signed, as PEM files.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::scratch_dir;

/// Another `Certificates` is another authority, which trusts none of these.
pub struct Certificates {
    dir: PathBuf,
    /// The authority's own certificate.
    pub ca: String,
    /// For `localhost` and `127.0.0.1`.
    pub server: Identity,
    /// With the subject `CN=offramp`.
    pub client: Identity,
}

/// The paths of a certificate and its key.
pub struct Identity {
    pub certificate: String,
    /// PKCS #8, not encrypted, readable by its owner only.
    pub key: String,
    /// The key, then the certificate, as Kafka reads them.
    pub both: String,
}

impl Certificates {
    #[expect(clippy::new_without_default, reason = "each is a different authority")]
    pub fn new() -> Self {
        let dir = scratch_dir("certificates");
        let ca = issue(&dir, "ca", &["-addext", "keyUsage=critical,keyCertSign"]).certificate;
        let server = sign(&dir, "server", "DNS:localhost,IP:127.0.0.1");
        let client = sign(&dir, "offramp", "DNS:offramp");
        Self { dir, ca, server, client }
    }

    /// A certificate with the subject `CN=name`, good for that host name alone.
    pub fn named(&self, name: &str) -> Identity {
        sign(&self.dir, name, &format!("DNS:{name}"))
    }
}

impl Identity {
    /// As `openssl req -x509` makes one: its own authority, with the subject `CN=name`.
    pub fn self_signed(name: &str, arguments: &[&str]) -> Self {
        issue(&scratch_dir("certificates"), name, arguments)
    }
}

fn sign(dir: &Path, name: &str, hosts: &str) -> Identity {
    let hosts = format!("subjectAltName={hosts}");
    let mut arguments = vec!["-CA", "ca.pem", "-CAkey", "ca.key"];
    for extension in [&hosts, "basicConstraints=CA:FALSE", "extendedKeyUsage=serverAuth,clientAuth"]
    {
        arguments.extend(["-addext", extension]);
    }
    issue(dir, name, &arguments)
}

fn issue(dir: &Path, name: &str, arguments: &[&str]) -> Identity {
    let path = |suffix: &str| dir.join(format!("{name}.{suffix}")).to_str().unwrap().to_owned();
    let (certificate, key, both) = (path("pem"), path("key"), path("both.pem"));
    let output = Command::new("openssl")
        .current_dir(dir)
        .args("req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc -days 2".split(' '))
        .args(["-subj", &format!("/CN={name}"), "-keyout", &key, "-out", &certificate])
        .args(arguments)
        .output()
        .expect("openssl is installed");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    fs::write(&both, [fs::read(&key).unwrap(), fs::read(&certificate).unwrap()].concat()).unwrap();
    Identity { certificate, key, both }
}
