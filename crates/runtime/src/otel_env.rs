//! Reads the standard `OTEL_*` variables for the span exporter. They override the `[telemetry]`
//! table of the configuration.

use std::fmt::Display;
use std::path::Path;

use offramp_config::{Error, Telemetry};
use offramp_pem::{read_certificates, read_private_key};

/// Where spans go.
pub(crate) struct Destination {
    /// For the log, which must not show the URL's secrets.
    pub name: String,
    pub url: String,
    pub protocol: Protocol,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Protocol {
    Grpc,
    Http,
}

impl Destination {
    /// `None` if tracing is off.
    pub fn new(telemetry: &Telemetry) -> Result<Option<Self>, Error> {
        let exporter = variable("OTEL_TRACES_EXPORTER").map(|name| name.to_lowercase());
        if variable("OTEL_SDK_DISABLED").is_some_and(|value| is_true(&value)) {
            return Ok(None);
        }
        match exporter.as_deref() {
            None | Some("otlp") => {}
            Some("none") => return Ok(None),
            Some(other) => return Err(unsupported("OTEL_TRACES_EXPORTER", other, "otlp or none")),
        }
        let (name, mut url) = match (otlp_variable("ENDPOINT"), &telemetry.otlp) {
            (Some(named), _) => named,
            (None, Some(otlp)) => (otlp.to_string(), otlp.expose()?),
            (None, None) => return Ok(None),
        };
        let protocol = match otlp_variable("PROTOCOL") {
            None => Protocol::Grpc,
            Some((_, protocol)) if protocol.eq_ignore_ascii_case("grpc") => Protocol::Grpc,
            Some((_, protocol)) if protocol.eq_ignore_ascii_case("http/protobuf") => Protocol::Http,
            Some((name, other)) => return Err(unsupported(&name, &other, "grpc or http/protobuf")),
        };
        if let Some((name, kind)) = otlp_variable("COMPRESSION").filter(|(_, kind)| kind != "none")
        {
            return Err(unsupported(&name, &kind, "none"));
        }
        if !url.contains("://") {
            let insecure = otlp_variable("INSECURE").is_some_and(|(_, value)| is_true(&value));
            url = format!("{}://{url}", if insecure { "http" } else { "https" });
        }
        // The traces-only variable gives a complete URL. Any other endpoint needs the path added.
        if protocol == Protocol::Http && variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").is_none() {
            url = format!("{}/v1/traces", url.trim_end_matches('/').trim_end_matches("/v1/traces"));
        }
        Ok(Some(Self { name, url, protocol }))
    }
}

/// Which messages are traced.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sampling {
    pub ratio: f64,
    /// A producer's `traceparent` decides, where there is one.
    pub parent_based: bool,
}

impl Sampling {
    pub fn new(telemetry: &Telemetry) -> Result<Self, Error> {
        let Some(sampler) = variable("OTEL_TRACES_SAMPLER").map(|name| name.to_lowercase()) else {
            return Ok(Self { ratio: telemetry.sample, parent_based: true });
        };
        let ratio = match sampler.trim_start_matches("parentbased_") {
            "always_on" => 1.0,
            "always_off" => 0.0,
            "traceidratio" => variable("OTEL_TRACES_SAMPLER_ARG")
                .map_or(Some(1.0), |ratio| ratio.parse().ok())
                .filter(|ratio| (0.0..=1.0).contains(ratio))
                .ok_or_else(|| {
                    Error::new("OTEL_TRACES_SAMPLER_ARG: must be a share from 0 to 1")
                })?,
            _ => {
                return Err(unsupported(
                    "OTEL_TRACES_SAMPLER",
                    &sampler,
                    "parentbased_traceidratio",
                ));
            }
        };
        Ok(Self { ratio, parent_based: sampler.starts_with("parentbased_") })
    }
}

pub(crate) fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The name and value of the variable for traces, or else of the one for all signals.
pub(crate) fn otlp_variable(suffix: &str) -> Option<(String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"));
    names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
}

/// The PEM files that the variables name for the connection to the collector.
pub(crate) struct TlsFiles {
    pub authorities: Option<Vec<u8>>,
    /// The client's certificate and its key.
    pub identity: Option<(Vec<u8>, Vec<u8>)>,
}

impl TlsFiles {
    pub fn read() -> Result<Self, Error> {
        let certificates = |path: &Path| read_certificates(path).map(|file| file.pem);
        Ok(Self {
            authorities: otlp_file("CERTIFICATE", certificates)?,
            identity: otlp_file("CLIENT_CERTIFICATE", certificates)?
                .zip(otlp_file("CLIENT_KEY", read_private_key)?),
        })
    }
}

fn otlp_file(
    suffix: &str,
    read: fn(&Path) -> Result<Vec<u8>, offramp_pem::Error>,
) -> Result<Option<Vec<u8>>, Error> {
    let Some((name, path)) = otlp_variable(suffix) else { return Ok(None) };
    read(path.as_ref()).map(Some).map_err(|error| Error::new(format!("{name}: {error}")))
}

pub(crate) fn unusable(problem: &dyn Display) -> Error {
    Error::new(format!("cannot export traces: {problem}; check telemetry.otlp and OTEL_*"))
}

fn is_true(value: &str) -> bool {
    value.eq_ignore_ascii_case("true")
}

fn unsupported(name: &str, value: &str, instead: &str) -> Error {
    Error::new(format!("{name}: {value} is not supported; use {instead}"))
}
