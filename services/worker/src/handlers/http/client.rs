//! Builds the HTTP client of the `http` handler from the queue's settings, and tests the connection
//! for `offramp check`.

use std::cell::Cell;
use std::error::Error as _;
use std::time::Duration;

use offramp_config::Error;
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use reqwest::{Client, ClientBuilder, Request, Response, Url, redirect};

use super::target::Target;

pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long an idle connection is kept. This is shorter than the keep-alive of common servers, so
/// that few requests go out on a connection that the server is closing.
const IDLE_TIMEOUT: Duration = Duration::from_millis(1500);

tokio::task_local! {
    /// Whether the request that this task is sending has had to open a connection.
    static HAS_CONNECTED: Cell<bool>;
}

/// The URL without its login, and the headers that every request carries.
pub(super) fn url_and_headers(
    url: Url,
    settings: &offramp_config::Http,
) -> Result<(Url, HeaderMap), Error> {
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
    // Building a request moves a user and password from the URL into a header.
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
    let record_connect = tower::util::MapRequestLayer::new(|destination| {
        let _ = HAS_CONNECTED.try_with(|has_connected| has_connected.set(true));
        destination
    });
    let mut builder = builder
        .connector_layer(record_connect)
        .redirect(redirect::Policy::none())
        // reqwest retries only over HTTP/2, but would copy every request to be able to.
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
        // Plain HTTP needs no system certificates, and a slim image may lack them.
        builder = builder.tls_certs_only([]);
    }
    builder.build().map_err(|error| settings.url.error(describe(error)))
}

/// Sends the request, and also returns whether it went over a reused connection.
pub(super) async fn send(client: &Client, request: Request) -> (reqwest::Result<Response>, bool) {
    let sending = async { (client.execute(request).await, !HAS_CONNECTED.with(Cell::get)) };
    HAS_CONNECTED.scope(Cell::new(false), sending).await
}

/// Connects as the handler would, TLS included, and disconnects before sending a request. The outer
/// error is a wrong setting; the inner one says why connecting failed.
pub async fn reach_http(settings: &offramp_config::Http) -> Result<Result<(), String>, Error> {
    const CONNECTED: &str = "connected, and hung up";
    let hang_up = tower::util::MapResultLayer::new(|connection: Result<_, tower::BoxError>| {
        connection.and(Err::<_, tower::BoxError>(CONNECTED.into()))
    });
    let url = Target::new(settings)?.url;
    let builder = Client::builder().connect_timeout(CONNECT_TIMEOUT).connector_layer(hang_up);
    let ending = build(settings, &url, builder)?.head(url).send().await.err().map(describe);
    Ok(ending.filter(|reason| !reason.ends_with(CONNECTED)).map_or(Ok(()), Err))
}

/// Describes an error by its root cause and the server's address. The URL is left out because it
/// may hold a secret.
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
