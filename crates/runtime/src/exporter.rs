//! Exports spans to an OpenTelemetry collector, over gRPC or HTTP, as the configuration and the
//! standard `OTEL_*` variables direct.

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

use crate::otel_env::{Destination, Protocol, TlsFiles, unusable, variable};
use crate::otlp_http::HttpExporter;
use crate::{CancellationToken, Dependency, Service, instance_name};

/// How many spans may wait for export. Further ones are dropped, so that work is never blocked.
const QUEUE_SPANS: usize = 16_384;

pub(crate) struct CollectorClient {
    destination: Destination,
    /// Tracks the collector's outages for the log. It is not part of readiness, since work goes on
    /// without the collector.
    health: Dependency,
    /// The connection lives on its own thread, so it takes no time from the services' runtime
    /// and outlives it for the last flush.
    runtime: Handle,
    _running: DropGuard,
}

impl CollectorClient {
    /// `None` if tracing is off.
    pub fn new(telemetry: &Telemetry) -> Result<Option<Self>, Error> {
        let Some(destination) = Destination::new(telemetry)? else { return Ok(None) };
        let running = CancellationToken::new();
        let stopped = running.clone().cancelled_owned();
        let no_thread = |error| Error::new(format!("cannot start the thread for traces: {error}"));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime.map_err(no_thread)?;
        let handle = runtime.handle().clone();
        let thread = std::thread::Builder::new().name("traces".to_owned());
        thread.spawn(move || runtime.block_on(stopped)).map_err(no_thread)?;
        Ok(Some(Self {
            health: Dependency::new(&format!(
                "the trace collector at {} (work goes on)",
                destination.name
            )),
            _running: running.drop_guard(),
            destination,
            runtime: handle,
        }))
    }

    pub fn provider(&self, service: Service) -> Result<SdkTracerProvider, Error> {
        let _inside = self.runtime.enter();
        let otlp = match self.destination.protocol {
            Protocol::Grpc => Otlp::Grpc(grpc(&self.destination.url)?),
            Protocol::Http => Otlp::Http(HttpExporter::new(&self.destination.url)?),
        };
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
        // The ingestor makes the sampling decision for all services, so every span that is created
        // must be exported.
        Ok(SdkTracerProvider::builder()
            .with_sampler(Sampler::AlwaysOn)
            .with_resource(resource.build())
            .with_span_processor(processor.build())
            .build())
    }
}

fn grpc(url: &str) -> Result<opentelemetry_otlp::SpanExporter, Error> {
    let mut otlp = opentelemetry_otlp::SpanExporter::builder().with_tonic();
    if !url.starts_with("http://") {
        crate::install_tls_provider();
        otlp = otlp.with_tls_config(tls()?);
    }
    otlp.with_endpoint(url).build().map_err(|error| unusable(&error.to_string().replace(url, "…")))
}

fn tls() -> Result<ClientTlsConfig, Error> {
    let mut roots = rustls::RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    let mut tls = ClientTlsConfig::new().trust_anchors(roots.roots);
    let files = TlsFiles::read()?;
    if let Some(ca) = files.authorities {
        tls = tls.ca_certificate(Certificate::from_pem(ca));
    }
    if let Some((certificate, key)) = files.identity {
        tls = tls.identity(Identity::from_pem(certificate, key));
    }
    Ok(tls)
}

#[derive(Debug)]
enum Otlp {
    Grpc(opentelemetry_otlp::SpanExporter),
    Http(HttpExporter),
}

/// Wraps the OTLP exporter to log when the collector is down, which the SDK would not report.
#[derive(Debug)]
struct Exporter {
    otlp: Otlp,
    runtime: Handle,
    health: Dependency,
}

impl SpanExporter for Exporter {
    async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
        // The SDK polls this future on a plain thread, but the client needs tokio's timers, so each
        // poll enters the runtime.
        let mut export = pin!(async {
            match &self.otlp {
                Otlp::Grpc(grpc) => Ok(grpc.export(batch).await?),
                Otlp::Http(http) => http.export(batch).await,
            }
        });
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
        match &mut self.otlp {
            Otlp::Grpc(grpc) => grpc.set_resource(resource),
            Otlp::Http(http) => http.set_resource(resource),
        }
    }
}
