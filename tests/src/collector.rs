//! An OTLP receiver, by gRPC and by HTTP, that keeps the spans it is sent.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::body::Bytes;
use axum::http::{HeaderMap, HeaderValue, Request, Response};
use axum::routing::post;
use h2::RecvStream;
use h2::server::SendResponse;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::tonic::common::v1::KeyValue;
use opentelemetry_proto::tonic::common::v1::any_value::Value;
use opentelemetry_proto::tonic::trace::v1::status::StatusCode;
use prost::Message;
use tokio::net::TcpListener;
use tokio::runtime::Runtime;

use crate::sandbox::listen;
use crate::{Gate, free_port, wait};

/// What comes before a gRPC message: a flag and its length.
const GRPC_PREFIX: usize = 5;

pub struct Collector {
    grpc_port: u16,
    http_port: u16,
    received: Arc<Received>,
    runtime: Option<Runtime>,
}

#[derive(Default)]
struct Received {
    spans: Mutex<Vec<Span>>,
    bodies: Mutex<Vec<u8>>,
    answering: Gate,
}

#[derive(Clone, Debug)]
pub struct Span {
    pub name: String,
    /// Ids in hexadecimal; the parent is empty for the root of a trace.
    pub trace: String,
    pub id: String,
    pub parent: String,
    pub start_ns: u64,
    pub end_ns: u64,
    pub error: Option<String>,
    /// Its own and its resource's, as text.
    pub attributes: BTreeMap<String, String>,
    /// Those of the request that brought it.
    pub headers: Arc<HeaderMap>,
}

impl Span {
    #[track_caller]
    pub fn get(&self, attribute: &str) -> &str {
        self.attributes.get(attribute).unwrap_or_else(|| panic!("no {attribute} in {self:?}"))
    }

    pub fn offset(&self) -> u64 {
        self.get("messaging.kafka.offset").parse().unwrap()
    }
}

impl Default for Collector {
    fn default() -> Self {
        let mut collector = Self::down();
        collector.start();
        collector.answer();
        collector
    }
}

impl Collector {
    /// One that refuses connections until [`start`](Self::start), and after that takes requests
    /// but keeps them open until [`answer`](Self::answer).
    pub fn down() -> Self {
        Self {
            grpc_port: free_port(),
            http_port: free_port(),
            received: Arc::default(),
            runtime: None,
        }
    }

    pub fn start(&mut self) {
        let runtime = self.runtime.insert(wait::background_runtime());
        let _inside = runtime.enter();
        let [grpc, http] = [self.grpc_port, self.http_port]
            .map(|port| TcpListener::from_std(listen(port)).unwrap());
        runtime.spawn(serve_grpc(grpc, self.received.clone()));
        let received = self.received.clone();
        let export = async move |headers: HeaderMap, body: Bytes| {
            assert_eq!(headers["content-type"], "application/x-protobuf");
            received.take(headers, &body).await;
        };
        runtime.spawn(
            axum::serve(http, Router::new().route("/v1/traces", post(export))).into_future(),
        );
    }

    pub fn answer(&self) {
        self.received.answering.open();
    }

    pub fn grpc_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.grpc_port)
    }

    pub fn http_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.http_port)
    }

    pub fn spans(&self) -> Vec<Span> {
        self.received.spans.lock().unwrap().clone()
    }

    /// The bodies of all requests, as text. They also hold what a [`Span`] leaves out.
    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.received.bodies.lock().unwrap()).into_owned()
    }

    /// The spans of one name, by their start.
    pub fn named(&self, name: &str) -> Vec<Span> {
        let mut spans = self.spans();
        spans.retain(|span| span.name == name);
        spans.sort_by_key(|span| span.start_ns);
        spans
    }
}

async fn serve_grpc(listener: TcpListener, received: Arc<Received>) {
    while let Ok((socket, _)) = listener.accept().await {
        let received = received.clone();
        tokio::spawn(async move {
            let Ok(mut connection) = h2::server::handshake(socket).await else { return };
            while let Some(Ok((request, respond))) = connection.accept().await {
                tokio::spawn(export(request, respond, received.clone()));
            }
        });
    }
}

/// Fails only if the caller has gone.
async fn export(
    request: Request<RecvStream>,
    mut respond: SendResponse<Bytes>,
    received: Arc<Received>,
) -> Result<(), h2::Error> {
    let (head, mut stream) = request.into_parts();
    assert_eq!(head.uri.path(), "/opentelemetry.proto.collector.trace.v1.TraceService/Export");
    let mut body = Vec::new();
    while let Some(chunk) = stream.data().await.transpose()? {
        stream.flow_control().release_capacity(chunk.len())?;
        body.extend_from_slice(&chunk);
    }
    received.take(head.headers, &body[GRPC_PREFIX..]).await;
    let response = Response::builder().header("content-type", "application/grpc").body(());
    let mut reply = respond.send_response(response.unwrap(), false)?;
    reply.send_data(Bytes::from_static(&[0; GRPC_PREFIX]), false)?;
    let mut trailers = HeaderMap::new();
    trailers.insert("grpc-status", HeaderValue::from_static("0"));
    reply.send_trailers(trailers)
}

impl Received {
    async fn take(&self, headers: HeaderMap, body: &[u8]) {
        self.bodies.lock().unwrap().extend(body);
        let (request, headers) =
            (ExportTraceServiceRequest::decode(body).unwrap(), Arc::new(headers));
        for of_resource in request.resource_spans {
            let resource = of_resource.resource.unwrap_or_default().attributes;
            let spans = of_resource.scope_spans.into_iter().flat_map(|scope| scope.spans);
            self.spans.lock().unwrap().extend(spans.map(|span| Span {
                name: span.name,
                trace: hex(&span.trace_id),
                id: hex(&span.span_id),
                parent: hex(&span.parent_span_id),
                start_ns: span.start_time_unix_nano,
                end_ns: span.end_time_unix_nano,
                error: span.status.filter(|s| s.code() == StatusCode::Error).map(|s| s.message),
                attributes: resource.iter().chain(&span.attributes).map(as_text).collect(),
                headers: headers.clone(),
            }));
        }
        self.answering.pass().await;
    }
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn as_text(pair: &KeyValue) -> (String, String) {
    let text = match pair.value.as_ref().and_then(|any| any.value.as_ref()) {
        Some(Value::StringValue(text)) => text.clone(),
        Some(Value::IntValue(number)) => number.to_string(),
        other => format!("{other:?}"),
    };
    (pair.key.clone(), text)
}
