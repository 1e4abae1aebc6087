//! Java's trust stores and key stores. librdkafka reads PEM, and a key store in PKCS #12.

use std::io::Read;

use offramp_config::FileProperty;
use rdkafka::ClientConfig;
use rdkafka::error::KafkaError;
use rdkafka::producer::BaseProducer;
use regex::{Captures, Regex};

use super::Translation;

/// How a file in one of Java's own formats, JKS and JCEKS, begins.
const JAVA_FORMATS: [[u8; 4]; 2] = [[0xfe, 0xed, 0xfe, 0xed], [0xce; 4]];

pub(super) fn translate(translation: &mut Translation<'_>) {
    trust_store(translation);
    key_store(translation);
}

fn trust_store(translation: &mut Translation<'_>) {
    let [kind, location, _password, certificates] =
        take(translation, "ssl.truststore", ["type", "location", "password", "certificates"]);
    if translation.overrides(&["ssl.ca.location", "ssl.ca.pem"]) {
        return;
    }
    if let Some(certificates) = certificates {
        translation.set("ssl.ca.pem", &certificates, with_line_breaks(&certificates.value));
    }
    match location {
        Some(location) if is_pem(kind.as_ref()) => {
            translation.set("ssl.ca.location", &location, translation.path(&location));
        }
        Some(location) => translation.refuse(
            "ssl.truststore.location",
            &location,
            "only a PEM file can be read; run `keytool -list -rfc -keystore FILE > ca.pem`, and \
             set \"ssl.ca.location\" in kafka.properties to that",
        ),
        None => {}
    }
}

fn key_store(translation: &mut Translation<'_>) {
    let names = ["type", "location", "password", "key", "certificate.chain"];
    let [kind, location, password, key, chain] = take(translation, "ssl.keystore", names);
    if translation.overrides(&["ssl.key.location", "ssl.key.pem", "ssl.keystore.location"]) {
        translation.left.remove("ssl.key.password");
        return;
    }
    for (name, property) in [("ssl.key.pem", key), ("ssl.certificate.pem", chain)] {
        property.iter().for_each(|of| translation.set(name, of, with_line_breaks(&of.value)));
    }
    let Some(location) = location else { return };
    let path = translation.path(&location);
    if is_pem(kind.as_ref()) {
        translation.set("ssl.key.location", &location, path.clone());
        return translation.set("ssl.certificate.location", &location, path);
    }
    let password = password.map(|property| property.value).unwrap_or_default();
    // With these the store may be opened in another way than can be tried here.
    let is_adjusted = translation.overrides(&["ssl.keystore.password", "ssl.providers"])
        || translation.left.contains_key("ssl.providers");
    match try_pkcs12(&path, &password) {
        Err(problem) if !is_adjusted => {
            translation.refuse("ssl.keystore.location", &location, &problem)
        }
        _ => {
            translation.set("ssl.keystore.password", &location, password);
            translation.set("ssl.keystore.location", &location, path);
        }
    }
}

/// Takes out the properties that have these names after `store`. An empty one counts as missing.
fn take<const N: usize>(
    translation: &mut Translation<'_>,
    store: &str,
    names: [&str; N],
) -> [Option<FileProperty>; N] {
    names.map(|name| {
        translation.left.remove(&format!("{store}.{name}")).filter(|of| !of.value.is_empty())
    })
}

fn is_pem(kind: Option<&FileProperty>) -> bool {
    kind.is_some_and(|kind| kind.value.eq_ignore_ascii_case("PEM"))
}

/// Has a client with no brokers open the store, so that the reason can be given with the others.
fn try_pkcs12(path: &str, password: &str) -> Result<(), String> {
    let mut start = [0; 4];
    let read = std::fs::File::open(path).and_then(|mut file| file.read_exact(&mut start));
    read.map_err(|error| format!("{path} cannot be read: {error}"))?;
    if JAVA_FORMATS.contains(&start) {
        return Err(
            "is in Java's own format; convert it with `keytool -importkeystore -srckeystore \
                    FILE -destkeystore client.p12 -deststoretype PKCS12`"
                .to_owned(),
        );
    }
    let mut config = ClientConfig::new();
    config.set("security.protocol", "ssl").set("log_level", "0");
    config.set("ssl.keystore.location", path).set("ssl.keystore.password", password);
    match config.create::<BaseProducer>() {
        Ok(_) => Ok(()),
        Err(KafkaError::ClientCreation(reason)) if reason.contains("mac verify") => {
            Err("ssl.keystore.password does not open it; correct that".to_owned())
        }
        Err(_) => Err("is not PKCS #12, or has ciphers that OpenSSL no longer reads; run `openssl \
                       pkcs12 -legacy -noenc -in FILE -out client.pem`, and set \
                       \"ssl.key.location\" and \"ssl.certificate.location\" in kafka.properties to \
                       that"
            .to_owned()),
    }
}

/// A continued line loses its line break, which Java does not miss in PEM, and OpenSSL does.
fn with_line_breaks(pem: &str) -> String {
    let block = Regex::new(r"\s*(-----BEGIN [^-]+-----)([^-]*)(-----END [^-]+-----)\s*");
    let rewrite = |block: &Captures<'_>| {
        let body = Vec::from_iter(block[2].chars().filter(|c| !c.is_whitespace()));
        let lines = body.chunks(64).flat_map(|line| line.iter().chain(&['\n']));
        format!("{}\n{}{}\n", &block[1], String::from_iter(lines), &block[3])
    };
    block.expect("the pattern is valid").replace_all(pem, rewrite).into_owned()
}
