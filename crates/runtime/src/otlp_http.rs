//! Exports spans as OTLP over HTTP. Most other SDKs default to this protocol, so platforms often
//! set it for every process.
//!
//! It is implemented here because the exporter crate's own HTTP transport would add its whole
//! metrics SDK to the build.

use std::time::Duration;

use offramp_config::Error;
use opentelemetry_proto::tonic::collector::trace::v1::ExportTraceServiceRequest;
use opentelemetry_proto::transform::common::tonic::ResourceAttributesWithSchema;
use opentelemetry_proto::transform::trace::tonic::group_spans_by_resource_and_scope;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SpanData;
use percent_encoding::percent_decode_str;
use prost::Message;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Certificate, Client, Identity, Url};

use crate::otel_env::{TlsFiles, otlp_variable, unusable};

const TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug)]
pub(crate) struct HttpExporter {
    client: Client,
    url: Url,
    resource: ResourceAttributesWithSchema,
}

impl HttpExporter {
    pub fn new(url: &str) -> Result<Self, Error> {
        let url = Url::parse(url).map_err(|error| unusable(&error))?;
        crate::install_tls_provider();
        let mut builder = Client::builder().default_headers(headers()?).timeout(timeout()?);
        if crate::is_loopback(&url) {
            builder = builder.no_proxy();
        }
        let files = TlsFiles::read()?;
        if let Some(pem) = files.authorities {
            let roots = Certificate::from_pem_bundle(&pem).map_err(|error| unusable(&error))?;
            builder = builder.tls_certs_merge(roots);
        } else if url.scheme() == "http" {
            // No need to load the system's certificates, which a slim image may lack.
            builder = builder.tls_certs_only([]);
        }
        if let Some((pem, key)) = files.identity {
            let identity = Identity::from_pem(&[pem, key].join(&b'\n'));
            builder = builder.identity(identity.map_err(|error| unusable(&error))?);
        }
        let client = builder.build().map_err(|error| unusable(&error))?;
        Ok(Self { client, url, resource: ResourceAttributesWithSchema::default() })
    }

    pub fn set_resource(&mut self, resource: &Resource) {
        self.resource = resource.into();
    }

    pub async fn export(&self, spans: Vec<SpanData>) -> anyhow::Result<()> {
        let resource_spans = group_spans_by_resource_and_scope(spans, &self.resource);
        let body = ExportTraceServiceRequest { resource_spans }.encode_to_vec();
        let sent = self.client.post(self.url.clone()).body(body).send().await;
        // The URL is removed from the error, because it may hold a password.
        sent.and_then(reqwest::Response::error_for_status).map_err(reqwest::Error::without_url)?;
        Ok(())
    }
}

fn headers() -> Result<HeaderMap, Error> {
    let mut headers = HeaderMap::new();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/x-protobuf"));
    let Some((variable, pairs)) = otlp_variable("HEADERS") else { return Ok(headers) };
    let read = |pair: &str| {
        let (name, value) = pair.split_once('=')?;
        let value: Vec<u8> = percent_decode_str(value.trim()).collect();
        let mut value = HeaderValue::from_bytes(&value).ok()?;
        value.set_sensitive(true);
        Some((HeaderName::try_from(name.trim()).ok()?, value))
    };
    for pair in pairs.split(',').filter(|pair| !pair.trim().is_empty()) {
        let wrong = || Error::new(format!("{variable}: must be name=value, with commas between"));
        let (name, value) = read(pair).ok_or_else(wrong)?;
        headers.insert(name, value);
    }
    Ok(headers)
}

fn timeout() -> Result<Duration, Error> {
    let Some((name, millis)) = otlp_variable("TIMEOUT") else { return Ok(TIMEOUT) };
    let wrong = |_| Error::new(format!("{name}: must be a number of milliseconds"));
    millis.parse().map(Duration::from_millis).map_err(wrong)
}
