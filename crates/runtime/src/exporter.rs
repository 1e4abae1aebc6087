//! The way to the collector, as the configuration and the standard `OTEL_*` variables describe it.

use std::future::poll_fn;
use std::pin::pin;
use std::time::Duration;

use offramp_config::{Error, Telemetry};
use opentelemetry::KeyValue;
use opentelemetry_otlp::tonic_types::transport::{Certificate, ClientTlsConfig, Identity};
use opentelemetry_otlp::{WithExportConfig, WithTonicConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::error::OTelSdkResult;
use opentelemetry_sdk::trace::{
    BatchConfigBuilder, BatchSpanProcessor, Sampler, SdkTracerProvider, SpanData, SpanExporter,
};
use tokio::runtime::Handle;
use tokio_util::sync::DropGuard;

use crate::{CancellationToken, Dependency, Service, instance_name};

/// Spans beyond this many wait for nobody: they are dropped.
const QUEUE_SPANS: usize = 16_384;

pub(crate) struct Collector {
    endpoint: String,
    tls: ClientTlsConfig,
    /// Not part of readiness, since work goes on without it.
    health: Dependency,
    /// The connection lives on its own thread, so it takes no time from the services' runtime
    /// and outlives it for the last flush.
    runtime: Handle,
    _running: DropGuard,
}

impl Collector {
    /// `None` if tracing is off.
    pub fn new(telemetry: &Telemetry) -> Result<Option<Self>, Error> {
        let is = |name, value: &str| variable(name).is_some_and(|v| v.eq_ignore_ascii_case(value));
        if is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") {
            return Ok(None);
        }
        let (name, endpoint) = match (otlp_variable("ENDPOINT"), &telemetry.otlp) {
            (Some(named), _) => named,
            (None, Some(otlp)) => (otlp.to_string(), otlp.expose()?),
            (None, None) => return Ok(None),
        };
        if let Some((name, protocol)) = otlp_variable("PROTOCOL").filter(|(_, p)| p != "grpc") {
            return Err(Error::new(format!(
                "{name}: {protocol} is not supported; use grpc, usually on port 4317"
            )));
        }
        let running = CancellationToken::new();
        let stopped = running.clone().cancelled_owned();
        let no_thread = |error| Error::new(format!("cannot start the thread for traces: {error}"));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(no_thread)?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("traces".to_owned());
        thread.spawn(move || runtime.block_on(stopped)).map_err(no_thread)?;
        Ok(Some(Self {
            health: Dependency::new(&format!("the trace collector at {name} (work goes on)")),
            _running: running.drop_guard(),
            tls: if endpoint.starts_with("http://") { ClientTlsConfig::new() } else { tls()? },
            endpoint,
            runtime: handle,
        }))
    }

    pub fn provider(&self, service: Service) -> Result<SdkTracerProvider, Error> {
        let _inside = self.runtime.enter();
        let mut otlp = opentelemetry_otlp::SpanExporter::builder().with_tonic();
        if !self.endpoint.starts_with("http://") {
            crate::install_tls_provider();
            otlp = otlp.with_tls_config(self.tls.clone());
        }
        let otlp = otlp.with_endpoint(&self.endpoint).build().map_err(|error| {
            let problem = error.to_string().replace(&self.endpoint, "…");
            Error::new(format!("cannot export traces: {problem}; check telemetry.otlp and OTEL_*"))
        })?;
        let exporter =
            Exporter { otlp, runtime: self.runtime.clone(), health: self.health.clone() };

        let mut batches = BatchConfigBuilder::default();
        if variable("OTEL_BSP_MAX_QUEUE_SIZE").is_none() {
            batches = batches.with_max_queue_size(QUEUE_SPANS);
        }
        if variable("OTEL_BSP_SCHEDULE_DELAY").is_none() {
            batches = batches.with_scheduled_delay(Duration::from_millis(500));
        }
        let name = variable("OTEL_SERVICE_NAME").unwrap_or_else(|| service.program().to_owned());
        let resource = Resource::builder().with_service_name(name).with_attributes([
            KeyValue::new("service.version", env!("CARGO_PKG_VERSION")),
            KeyValue::new("service.instance.id", instance_name()),
        ]);
        let processor = BatchSpanProcessor::builder(exporter).with_batch_config(batches.build());
        // The ingestor samples once for all services; a span that is asked for is wanted.
        Ok(SdkTracerProvider::builder()
            .with_sampler(Sampler::AlwaysOn)
            .with_resource(resource.build())
            .with_span_processor(processor.build())
            .build())
    }
}

/// `telemetry.sample`, unless `OTEL_TRACES_SAMPLER` says otherwise.
pub(crate) fn sample_ratio(telemetry: &Telemetry) -> Result<f64, Error> {
    let Some(sampler) = variable("OTEL_TRACES_SAMPLER") else { return Ok(telemetry.sample) };
    match sampler.to_lowercase().trim_start_matches("parentbased_") {
        "always_on" => Ok(1.0),
        "always_off" => Ok(0.0),
        "traceidratio" => (variable("OTEL_TRACES_SAMPLER_ARG")
            .map_or(Some(1.0), |r| r.parse().ok()))
        .filter(|ratio| (0.0..=1.0).contains(ratio))
        .ok_or_else(|| Error::new("OTEL_TRACES_SAMPLER_ARG: must be a share from 0 to 1")),
        _ => Err(Error::new(format!(
            "OTEL_TRACES_SAMPLER: {sampler} is not supported; use parentbased_traceidratio"
        ))),
    }
}

fn tls() -> Result<ClientTlsConfig, Error> {
    let pem = |suffix| {
        let read = |(name, path): (String, String)| {
            std::fs::read(&path).map_err(|e| Error::new(format!("{name}: cannot read {path}: {e}")))
        };
        otlp_variable(suffix).map(read).transpose()
    };
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let mut tls = ClientTlsConfig::new().trust_anchors(roots.roots);
    if let Some(ca) = pem("CERTIFICATE")? {
        tls = tls.ca_certificate(Certificate::from_pem(ca));
    }
    if let (Some(certificate), Some(key)) = (pem("CLIENT_CERTIFICATE")?, pem("CLIENT_KEY")?) {
        tls = tls.identity(Identity::from_pem(certificate, key));
    }
    Ok(tls)
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var(name).ok()?;
    Some(value.trim().to_owned()).filter(|value| !value.is_empty())
}

/// The name and value of the variable for traces, or else of the one for all signals.
fn otlp_variable(suffix: &str) -> Option<(String, String)> {
    let names = ["TRACES_", ""].map(|signal| format!("OTEL_EXPORTER_OTLP_{signal}{suffix}"));
    names.into_iter().find_map(|name| variable(&name).map(|value| (name, value)))
}

/// Says when the collector is down, which the SDK would keep to itself.
#[derive(Debug)]
struct Exporter {
    otlp: opentelemetry_otlp::SpanExporter,
    runtime: Handle,
    health: Dependency,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        // The SDK polls this on a plain thread, where the client would find no timers.
        let mut export = pin!(self.otlp.export(batch));
        let result = poll_fn(|task| {
            let _inside = self.runtime.enter();
            export.as_mut().poll(task)
        });
        match result.await {
            Ok(()) => self.health.ok(),
            Err(error) => self.health.failed(&error),
        }
        Ok(())
    }

    fn set_resource(&mut self, resource: &Resource) {
        self.otlp.set_resource(resource);
    }
}
