//! Where and how the `http` handler sends a message, and what the answer's status means.

use bytes::Bytes;
use offramp_config::{Error, Http, Secret, TombstoneRequest};
use offramp_fields::UrlTemplate;
use reqwest::header::{CONTENT_LENGTH, CONTENT_TYPE, HeaderMap};
use reqwest::{Method, Request, Url};

use super::client;
use super::response::Statuses;
use crate::message::Message;

pub(super) struct Target {
    method: Method,
    /// Without its login. If it has fields, a letter stands in place of each.
    pub url: Url,
    template: UrlTemplate,
    headers: HeaderMap,
    pub statuses: Statuses,
}

impl Target {
    pub fn new(settings: &Http) -> Result<Self, Error> {
        Self::at(&settings.url, settings)
    }

    /// The target that `on_tombstone` makes of this one.
    pub fn for_tombstones(
        &self,
        instead: &TombstoneRequest,
        settings: &Http,
    ) -> Result<Self, Error> {
        let url = instead.url.as_ref().unwrap_or(&settings.url);
        let mut target = Self::at(url, settings)?;
        if target.url.origin() != self.url.origin() {
            return Err(url.error("must have the scheme, host and port of the handler's url"));
        }
        if let Some(field) = target.template.fields().find(|field| field.lies_in_value()) {
            return Err(url.error(format!(
                "a tombstone has no value, and so no {field}; give on_tombstone a url with {{key}} \
                 or {{key:/POINTER}}"
            )));
        }
        // The login of the handler's URL applies, unless this one has its own.
        let own_headers = std::mem::replace(&mut target.headers, self.headers.clone());
        target.headers.extend(own_headers);
        // Some servers refuse a request that names JSON and has no body.
        target.headers.remove(CONTENT_TYPE);
        target.method = method(instead.method.unwrap_or(settings.method));
        target.statuses.add_done(&instead.done_statuses);
        Ok(target)
    }

    fn at(url: &Secret, settings: &Http) -> Result<Self, Error> {
        let template = UrlTemplate::parse(&url.expose()?).map_err(|problem| url.error(problem))?;
        let sample = Url::parse(&template.sample()).map_err(|error| url.error(error))?;
        let (url, headers) = client::url_and_headers(sample, settings)?;
        let (method, statuses) = (method(settings.method), Statuses::new(settings));
        Ok(Self { method, url, template, headers, statuses })
    }

    /// Why the message cannot fill the URL's fields, if it cannot.
    pub fn refusal(&self, message: &Message) -> Option<String> {
        let why = self.template.has_fields().then(|| self.url_for(message))?.err()?;
        Some(format!("the url cannot be filled: {why}"))
    }

    /// A request with the configured headers, for a message that has no [`Self::refusal`].
    pub fn request(&self, message: &Message, body: Bytes) -> Request {
        let url = match self.template.has_fields() {
            true => self.url_for(message).expect("it has no refusal"),
            false => self.url.clone(),
        };
        let mut request = Request::new(self.method.clone(), url);
        request.headers_mut().clone_from(&self.headers);
        // An empty body is sent without this header by default, and some servers answer 411.
        if body.is_empty() {
            request.headers_mut().insert(CONTENT_LENGTH, 0.into());
        }
        *request.body_mut() = Some(body.into());
        request
    }

    fn url_for(&self, message: &Message) -> Result<Url, String> {
        /// The HTTP client takes no longer URL.
        const MAX_BYTES: usize = 65_534;
        let rest = self.template.path_and_query(&message.record(), message.topic())?;
        let url = Url::parse(&(self.url.origin().ascii_serialization() + &rest));
        match url.map_err(|error| error.to_string())? {
            url if url.as_str().len() <= MAX_BYTES => Ok(url),
            _ => Err(format!("it would be longer than {MAX_BYTES} bytes")),
        }
    }
}

fn method(method: offramp_config::Method) -> Method {
    match method {
        offramp_config::Method::Post => Method::POST,
        offramp_config::Method::Put => Method::PUT,
        offramp_config::Method::Patch => Method::PATCH,
        offramp_config::Method::Delete => Method::DELETE,
    }
}
