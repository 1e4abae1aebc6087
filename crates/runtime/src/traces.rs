//! The API with which services create trace spans. A finished span is only queued for export, and
//! is dropped if the queue is full, so a slow collector cannot slow the work.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, OnceLock, mpsc};
use std::time::{Duration, SystemTime};

use offramp_config::{Error, Telemetry};
use offramp_core::TraceContext;
use opentelemetry::trace::{
    Span as _, SpanContext, SpanId, Status, TraceContextExt, TraceFlags, TraceId, TraceState,
    Tracer as _, TracerProvider as _,
};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider};
use tracing::{Dispatch, Level, Span, Subscriber};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::Layer;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;
use tracing_subscriber::registry::LookupSpan;

use crate::Service;
use crate::exporter::CollectorClient;
use crate::health::lock;
use crate::otel_env::Sampling;

pub(crate) const HANDLE_TARGET: &str = "offramp::handle";
const FLUSH_WITHIN: Duration = Duration::from_secs(1);

/// The traces of a process. The default is off.
#[derive(Clone, Default)]
pub struct Tracing(Option<Arc<TracerRegistry>>);

struct TracerRegistry {
    /// One for each service, since a provider has one `service.name`.
    tracers: Mutex<BTreeMap<Service, (SdkTracerProvider, Tracer)>>,
    collector: CollectorClient,
    sampling: Sampling,
}

impl Tracing {
    pub(crate) fn new(telemetry: &Telemetry) -> Result<Self, Error> {
        let Some(collector) = CollectorClient::new(telemetry)? else { return Ok(Self::default()) };
        let sampling = Sampling::new(telemetry)?;
        let registry = TracerRegistry { tracers: Mutex::default(), collector, sampling };
        // Build one tracer now, so that wrong exporter settings are reported at start-up.
        registry.tracer(Service::Worker)?;
        Ok(Self(Some(Arc::new(registry))))
    }

    pub fn tracer(&self, service: Service) -> Tracer {
        let Some(registry) = &self.0 else { return Tracer::default() };
        let tracer = registry.tracer(service).unwrap_or_else(|error| {
            tracing::warn!("the {service} goes without tracing: {error}");
            Tracer::default()
        });
        Tracer { _exporting: self.clone(), ..tracer }
    }

    /// Sends what is queued, and blocks for a second at most.
    pub fn flush(&self) {
        let Some(registry) = &self.0 else { return };
        let (working, all_done) = mpsc::channel::<()>();
        for (provider, _) in lock(&registry.tracers).values() {
            let (provider, working) = (provider.clone(), working.clone());
            let _ = std::thread::Builder::new().spawn(move || {
                let _ = provider.force_flush();
                drop(working);
            });
        }
        drop(working);
        let _ = all_done.recv_timeout(FLUSH_WITHIN);
    }

    /// A subscriber layer that exports only `handle` spans. All other spans exist only for the
    /// logs.
    pub(crate) fn layer<S>(&self) -> Option<impl Layer<S> + use<S>>
    where
        S: Subscriber + for<'a> LookupSpan<'a>,
    {
        self.tracer(Service::Worker).active.map(|active| handle_layer(active.sdk.clone()))
    }
}

impl TracerRegistry {
    fn tracer(&self, service: Service) -> Result<Tracer, Error> {
        let mut tracers = lock(&self.tracers);
        if let Some((_, tracer)) = tracers.get(&service) {
            return Ok(tracer.clone());
        }
        let provider = self.collector.provider(service)?;
        let tracer = Tracer::new(&provider, self.sampling);
        tracers.insert(service, (provider, tracer.clone()));
        Ok(tracer)
    }
}

/// Makes the spans of one service. The default makes none.
#[derive(Clone, Default)]
pub struct Tracer {
    active: Option<Arc<ActiveTracer>>,
    _exporting: Tracing,
}

struct ActiveTracer {
    sdk: SdkTracer,
    sampling: Sampling,
    /// A private subscriber, used if the host program's own subscriber exports no spans.
    fallback: OnceLock<Dispatch>,
}

impl Tracer {
    fn new(provider: &SdkTracerProvider, sampling: Sampling) -> Self {
        let sdk = provider.tracer("offramp");
        let active = ActiveTracer { sdk, sampling, fallback: OnceLock::new() };
        Self { active: Some(Arc::new(active)), _exporting: Tracing::default() }
    }

    #[inline]
    pub fn enabled(&self) -> bool {
        self.active.is_some()
    }

    /// How likely a message is to be traced, given whether its `traceparent`, if any, is sampled.
    #[inline]
    pub fn chance(&self, parent_sampled: Option<bool>) -> f64 {
        let Some(active) = &self.active else { return 0.0 };
        let Sampling { ratio, parent_based } = active.sampling;
        parent_sampled.filter(|_| parent_based).map_or(ratio, f64::from)
    }

    /// Makes a span after the fact; without a parent it starts a trace. If tracing is off it
    /// gives the parent back (or zeros), so that later spans still find their trace.
    pub fn record(
        &self,
        name: &'static str,
        parent: Option<TraceContext>,
        start: SystemTime,
        end: SystemTime,
        attributes: impl IntoIterator<Item = KeyValue>,
        error: Option<&str>,
    ) -> TraceContext {
        let Some(active) = &self.active else { return parent.unwrap_or_default() };
        let mut span = (active.sdk.span_builder(name))
            .with_start_time(start)
            .with_attributes(attributes)
            .start_with_context(&active.sdk, &parent.map_or_else(Context::new, remote));
        if let Some(error) = error {
            span.set_status(Status::error(error.to_owned()));
        }
        let ids = ids_of(span.span_context());
        // The start may come from another machine's clock, and so lie after the end.
        span.end_with_timestamp(end.max(start));
        ids
    }

    /// The span of one attempt, which ends when it is dropped, and its ids for the handler's
    /// `traceparent`. Logs inside it carry the trace id, even if tracing is off here.
    pub fn handle_span(
        &self,
        parent: TraceContext,
        attributes: impl IntoIterator<Item = KeyValue>,
    ) -> (Span, TraceContext) {
        let context = remote(parent);
        let trace_id = context.span().span_context().trace_id();
        // The span has the error level, so that it shows in log lines under any log filter.
        let open = || tracing::error_span!(target: HANDLE_TARGET, "handle", %trace_id, otel.kind = "consumer");
        let mut span = open();
        if span.set_parent(context.clone()).is_err() {
            let Some(active) = &self.active else { return (span, parent) };
            let fallback = active.fallback.get_or_init(|| {
                Dispatch::new(tracing_subscriber::registry().with(handle_layer(active.sdk.clone())))
            });
            span = tracing::dispatcher::with_default(fallback, open);
            let _ = span.set_parent(context);
        }
        for KeyValue { key, value, .. } in attributes {
            span.set_attribute(key, value);
        }
        let ids = ids_of(span.context().span().span_context());
        (span, ids)
    }

    /// Marks the span of [`Self::handle_span`] as failed.
    pub fn fail(span: &Span, error: &str) {
        span.set_status(Status::error(error.to_owned()));
    }
}

fn handle_layer<S: Subscriber + for<'a> LookupSpan<'a>>(sdk: SdkTracer) -> impl Layer<S> {
    (tracing_opentelemetry::layer().with_tracer(sdk))
        .with_location(false)
        .with_threads(false)
        .with_target(false)
        .with_tracked_inactivity(false)
        .with_filter(Targets::new().with_target(HANDLE_TARGET, Level::ERROR))
}

fn remote(ids: TraceContext) -> Context {
    let trace = TraceId::from_bytes(std::array::from_fn(|i| ids[i]));
    let span = SpanId::from_bytes(std::array::from_fn(|i| ids[16 + i]));
    let parent = SpanContext::new(trace, span, TraceFlags::SAMPLED, true, TraceState::NONE);
    Context::new().with_remote_span_context(parent)
}

fn ids_of(span: &SpanContext) -> TraceContext {
    let mut ids = [0; 24];
    ids[..16].copy_from_slice(&span.trace_id().to_bytes());
    ids[16..].copy_from_slice(&span.span_id().to_bytes());
    ids
}

#[cfg(test)]
mod tests {
    use opentelemetry_sdk::error::OTelSdkResult;
    use opentelemetry_sdk::trace::{SpanData, SpanExporter};

    use super::*;

    #[derive(Clone, Debug, Default)]
    struct RecordingExporter(Arc<Mutex<Vec<SpanData>>>);

    impl SpanExporter for RecordingExporter {
        async fn export(&self, batch: Vec<SpanData>) -> OTelSdkResult {
            lock(&self.0).extend(batch);
            Ok(())
        }
    }

    /// Records a `stage` span under a producer's span and a failed `handle` span under that, and
    /// checks what is exported.
    fn check_one_trace(subscriber: impl FnOnce(SdkTracer) -> Dispatch) {
        let exporter = RecordingExporter::default();
        let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
        let tracer = Tracer::new(&provider, Sampling { ratio: 1.0, parent_based: true });
        let _default = tracing::dispatcher::set_default(&subscriber(provider.tracer("offramp")));

        let start = SystemTime::UNIX_EPOCH + Duration::from_secs(1);
        let end = start + Duration::from_secs(1);
        let stage = tracer.record("stage", Some([7; 24]), start, end, [], None);
        let (span, handle) = tracer.handle_span(stage, [KeyValue::new("attempt", 1)]);
        Tracer::fail(&span, "HTTP 500");
        drop(span);

        let spans = lock(&exporter.0);
        let [first, second] = &spans[..] else { panic!("expected two spans: {spans:?}") };
        assert_eq!((&*first.name, first.start_time, first.end_time), ("stage", start, end));
        assert_eq!(first.parent_span_id.to_bytes(), [7; 8]);
        assert_eq!((&*second.name, ids_of(&second.span_context)), ("handle", handle));
        assert_eq!(handle[..16], [7; 16]);
        assert_eq!(second.parent_span_id.to_bytes(), stage[16..]);
        assert_eq!(second.status, Status::error("HTTP 500"));
        assert!(second.attributes.contains(&KeyValue::new("attempt", 1)));
    }

    #[test]
    fn spans_continue_their_parents_trace_with_or_without_our_subscriber() {
        check_one_trace(|sdk| tracing_subscriber::registry().with(handle_layer(sdk)).into());
        check_one_trace(|_| tracing_subscriber::registry().into());
    }

    #[test]
    fn with_tracing_off_the_parent_is_passed_on() {
        let (tracer, now) = (Tracer::default(), SystemTime::now());
        assert_eq!(tracer.record("wait", Some([7; 24]), now, now, [], None), [7; 24]);
        assert_eq!(tracer.handle_span([7; 24], []).1, [7; 24]);
    }
}
