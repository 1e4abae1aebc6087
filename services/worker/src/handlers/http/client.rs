//! Connections to the handler's server.

use std::cell::Cell;
use std::error::Error as _;
use std::time::Duration;

use offramp_config::Error;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, ClientBuilder, Request, Response, Url, redirect};

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// Shorter than the keep-alive of common servers, so that few requests meet a closing connection.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1500);

tokio::task_local! {
    /// Whether the request that this task is sending has had to open a connection.
    static HAS_CONNECTED: Cell<bool>;
}

/// The URL, and the headers of every request.
pub(super) fn target(settings: &offramp_config::Http) -> Result<(Url, HeaderMap), Error> {
    let url = Url::parse(&settings.url.expose()?).map_err(|error| settings.url.error(error))?;
    let mut headers = HeaderMap::new();
    let content_type = HeaderValue::try_from(&settings.content_type);
    headers.insert(
        CONTENT_TYPE,
        content_type.map_err(|error| Error::new(format!("content_type: {error}")))?,
    );
    for (name, secret) in &settings.headers {
        let mut value =
            HeaderValue::try_from(secret.expose()?).map_err(|error| secret.error(error))?;
        value.set_sensitive(true);
        headers.insert(HeaderName::try_from(name).map_err(|error| secret.error(error))?, value);
    }
    // The builder turns a user and password in the URL into a header.
    let request = build(settings, &url, Client::builder())?.post(url).headers(headers).build();
    let request = request.map_err(|error| settings.url.error(describe(error)))?;
    Ok((request.url().clone(), request.headers().clone()))
}

pub(super) fn build(
    settings: &offramp_config::Http,
    url: &Url,
    builder: ClientBuilder,
) -> Result<Client, Error> {
    offramp_runtime::install_tls_provider();
    let note_connecting = tower::util::MapRequestLayer::new(|destination| {
        let _ = HAS_CONNECTED.try_with(|has_connected| has_connected.set(true));
        destination
    });
    let mut builder = builder
        .connector_layer(note_connecting)
        .redirect(redirect::Policy::none())
        // It retries only over HTTP/2, but would copy every request to be able to.
        .retry(reqwest::retry::never().max_retries_per_request(0))
        .pool_idle_timeout(IDLE_TIMEOUT)
        .user_agent(concat!("offramp/", env!("CARGO_PKG_VERSION")));
    if offramp_runtime::is_loopback(url) {
        builder = builder.no_proxy();
    }
    if let Some(path) = &settings.ca_file {
        let tls = offramp_runtime::trust_only(path).map_err(|error| settings.url.error(error))?;
        builder = builder.tls_backend_preconfigured(tls);
    } else if url.scheme() == "http" {
        // No need to load the system's certificates, which a slim image may lack.
        builder = builder.tls_certs_only([]);
    }
    builder.build().map_err(|error| settings.url.error(describe(error)))
}

/// Also says whether the request went over a connection that had been used before.
pub(super) async fn send(client: &Client, request: Request) -> (reqwest::Result<Response>, bool) {
    let sending = async { (client.execute(request).await, !HAS_CONNECTED.with(Cell::get)) };
    HAS_CONNECTED.scope(Cell::new(false), sending).await
}

/// Connects as the handler would, TLS included, and hangs up before any request. The inner error
/// says why there was no connection.
pub async fn reach_http(settings: &offramp_config::Http) -> Result<Result<(), String>, Error> {
    const CONNECTED: &str = "connected, and hung up";
    let hang_up = tower::util::MapResultLayer::new(|connection: Result<_, tower::BoxError>| {
        connection.and(Err::<_, tower::BoxError>(CONNECTED.into()))
    });
    let (url, _) = target(settings)?;
    let builder = Client::builder().connect_timeout(CONNECT_TIMEOUT).connector_layer(hang_up);
    let ending = build(settings, &url, builder)?.head(url).send().await.err().map(describe);
    Ok(ending.filter(|reason| !reason.ends_with(CONNECTED)).map_or(Ok(()), Err))
}

/// The first cause, and the server's address, but not the URL, which may hold a secret.
pub(super) fn describe(error: reqwest::Error) -> String {
    let address = error
        .url()
        .and_then(|url| Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?)));
    let what = if error.is_connect() { "no connection to" } else { "no answer from" };
    let error = error.without_url();
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    let cause = causes.last().map_or_else(|| error.to_string(), ToString::to_string);
    address.map_or(cause.clone(), |address| format!("{what} {address}: {cause}"))
}
