//! NATS with TLS, a password, a token or a credentials file.

use std::fs;

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use nkeys::KeyPair;
use offramp_tests::{Certificates, Nats, Scenario, free_port};
use serde_json::{Value, json};

const SECRET: &str = "hunter2";

#[track_caller]
fn check(s: &Scenario, nats: Value, code: i32, says: &[&str]) {
    s.config.set("nats", nats);
    let output = s.offramp(&["check"]);
    output.assert_code(code).assert_says(says);
    assert!(!output.text().contains(SECRET), "{}", output.text());
}

/// Runs a monitor and a scaler until a count has passed from one to the other over NATS.
#[track_caller]
fn assert_events_pass(s: &Scenario) {
    s.config
        .set("scaler", json!({ "type": "command", "command": ["echo", "{service}={desired}"] }));
    // With no Redis to fall back on.
    let mut scaler = s.command("offramp-scaler");
    scaler.env("OFFRAMP_REDIS__URL", format!("redis://127.0.0.1:{}", free_port()));
    let mut monitor = s.command("offramp-lag-monitor");
    let both = [&mut scaler, &mut monitor].map(|one| s.spawn(one.env("RUST_LOG", "debug")));
    s.until("a count to arrive", || both[0].stdout().contains("worker=1"));
    for process in both {
        process.stop();
        assert!(!process.log().contains(SECRET), "{} has logged the secret", process.name());
    }
}

#[test]
fn tls_is_verified_and_a_wrong_password_is_told_from_a_wrong_address() {
    let (s, ours) = (Scenario::new(), Certificates::new());
    let tls = ["--tls", "--tlscert", &ours.server.certificate, "--tlskey", &ours.server.key];
    let nats = Nats::new(&[&tls[..], &["--user", "app", "--pass", "hunter2/@"]].concat());
    let at = |password: &str, address: &str| format!("tls://app:{password}@{address}");
    let url = at("hunter2%2F%40", &nats.address());

    let wrong = at("hunter22", &nats.address());
    check(&s, json!({ "url": wrong, "ca_file": ours.ca }), 1, &["refused the login", "password"]);
    let nowhere = at(SECRET, &format!("127.0.0.1:{}", free_port()));
    check(&s, json!({ "url": nowhere, "ca_file": ours.ca }), 1, &["cannot be reached"]);
    check(&s, json!({ "url": url }), 1, &["TLS failed", "nats.ca_file"]);
    check(&s, json!({ "url": url, "ca_file": Certificates::new().ca }), 1, &["TLS failed"]);
    check(&s, json!({ "url": url, "ca_file": ours.server.key }), 2, &["no PEM certificate"]);
    check(&s, json!({ "url": url, "ca_file": "missing.pem" }), 2, &["nats.ca_file", "missing.pem"]);
    check(&s, json!({ "url": at("hunter2/x", &nats.address()) }), 2, &["percent-encode"]);
    check(&s, json!({ "url": url, "ca_file": ours.ca }), 0, &["NATS at 127.0.0.1"]);
    assert_events_pass(&s);
}

#[test]
fn a_token_logs_in_and_a_ca_file_insists_on_tls() {
    let (s, nats) = (Scenario::new(), Nats::new(&["--auth", SECRET]));
    let url = format!("nats://{SECRET}@{}", nats.address());
    check(&s, json!({ "url": nats.url() }), 1, &["refused the login"]);
    check(&s, json!({ "url": url, "ca_file": Certificates::new().ca }), 1, &["TLS"]);
    check(&s, json!({ "url": url }), 0, &["NATS at"]);
}

/// A JWT of NATS's own kind, in which `issuer` vouches for `subject`.
fn jwt(issuer: &KeyPair, subject: &KeyPair, mut claims: Value) -> String {
    claims["version"] = 2.into();
    let body = json!({ "iat": 1, "iss": issuer.public_key(), "sub": subject.public_key(), "nats": claims });
    let parts = [json!({ "typ": "JWT", "alg": "ed25519-nkey" }), body];
    let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(issuer.sign(signed.as_bytes()).unwrap()))
}

#[test]
fn a_credentials_file_logs_in_with_the_least_permissions() {
    let s = Scenario::new();
    let (operator, account) = (KeyPair::new_operator(), KeyPair::new_account());
    let limits = json!({ "subs": -1, "data": -1, "payload": -1, "conn": -1, "wildcards": true });
    let settings = format!(
        "operator: {}\nresolver: MEMORY\nresolver_preload: {{ {}: {} }}\n",
        jwt(&operator, &operator, json!({ "type": "operator" })),
        account.public_key(),
        jwt(&operator, &account, json!({ "type": "account", "limits": limits })),
    );
    fs::write(s.dir.join("nats.conf"), settings).unwrap();
    let nats = Nats::new(&["--config", s.dir.join("nats.conf").to_str().unwrap()]);
    let write = |file: &str, account: &KeyPair| {
        let (user, allow) = (KeyPair::new_user(), json!({ "allow": ["offramp.scale.*.*"] }));
        let claims = json!({ "type": "user", "subs": -1, "data": -1, "payload": -1, "pub": allow, "sub": allow });
        let part =
            |name, text| format!("-----BEGIN {name}-----\r\n{text}\r\n------END {name}------\r\n");
        let jwt = part("NATS USER JWT", jwt(account, &user, claims));
        fs::write(s.dir.join(file), jwt + &part("USER NKEY SEED", user.seed().unwrap())).unwrap();
        json!({ "url": nats.url(), "credentials_file": file })
    };

    check(&s, write("stranger.creds", &KeyPair::new_account()), 1, &["nats.credentials_file"]);
    check(&s, json!({ "url": nats.url(), "credentials_file": "nats.conf" }), 2, &[".creds file"]);
    check(&s, write("user.creds", &account), 0, &["NATS at"]);
    assert_events_pass(&s);
}
