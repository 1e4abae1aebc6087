//! Real Chromium, driven over WebDriver with real clicks and keys.

use serde_json::{Value, json};

use crate::{Process, command, free_port, scratch_dir, wait, web};

/// A headless browser that can reach nothing but 127.0.0.1. It ends with its driver's group.
pub struct Browser {
    port: u16,
    session: String,
    _driver: Process,
}

impl Browser {
    /// WebDriver's names for keys.
    pub const ENTER: &str = "\u{e007}";
    pub const TAB: &str = "\u{e004}";
    pub const ESCAPE: &str = "\u{e00c}";

    #[expect(clippy::new_without_default, reason = "it starts a browser")]
    pub fn new() -> Self {
        let (port, dir) = (free_port(), scratch_dir("browser"));
        let mut driver = command("chromedriver");
        driver.arg(format!("--port={port}")).env("XDG_CONFIG_HOME", &dir);
        let driver = Process::spawn("chromedriver", &mut driver);
        wait::some("chromedriver to listen", || web(port, "GET /status", &[], ""));

        let profile = format!("--user-data-dir={}", dir.join("profile").display());
        let mut arguments = vec![
            "--headless",
            "--window-size=1280,1000",
            "--disable-gpu",
            "--disable-dev-shm-usage",
            "--disable-background-networking",
            "--disable-component-update",
            "--disable-quic",
            "--no-proxy-server",
            "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
            &profile,
        ];
        // Chromium refuses to run as root with its sandbox.
        arguments.extend(rustix::process::geteuid().is_root().then_some("--no-sandbox"));
        let wishes = json!({ "capabilities": { "alwaysMatch": {
            "goog:chromeOptions": { "args": arguments },
            "goog:loggingPrefs": { "browser": "SEVERE" },
        }}});
        let answer = web(port, "POST /session", &[], &wishes.to_string()).unwrap().json();
        let session = answer["value"]["sessionId"].as_str();
        let session = session.unwrap_or_else(|| panic!("Chromium does not start: {answer}"));
        Self { port, session: session.to_owned(), _driver: driver }
    }

    pub fn open(&self, url: &str) {
        self.send("url", json!({ "url": url })).unwrap();
    }

    /// Runs the body of a function in the page, and awaits what it returns.
    #[track_caller]
    pub fn script(&self, body: &str) -> Value {
        self.send("execute/sync", json!({ "script": body, "args": [] })).unwrap()
    }

    /// What a person sees in each element that matches a CSS selector.
    pub fn texts(&self, selector: &str) -> Vec<String> {
        let all = format!("[...document.querySelectorAll({})]", json!(selector));
        serde_json::from_value(self.script(&format!("return {all}.map(e => e.innerText)"))).unwrap()
    }

    /// Waits for an element whose text contains `text`, and gives all of its text.
    #[track_caller]
    pub fn await_text(&self, selector: &str, text: &str) -> String {
        wait::some(&format!("{text:?} in {selector}"), || {
            self.texts(selector).into_iter().find(|shown| shown.contains(text))
        })
    }

    #[track_caller]
    pub fn await_gone(&self, selector: &str) {
        wait::until(&format!("no {selector}"), || self.texts(selector).is_empty());
    }

    /// Clicks the first enabled element whose text contains `text`, once there is one.
    #[track_caller]
    pub fn click(&self, selector: &str, text: &str) {
        let script = "return [...document.querySelectorAll(arguments[0])]
            .find(e => !e.disabled && e.innerText.includes(arguments[1]))";
        wait::some(&format!("{text:?} in {selector} to take a click"), || {
            let found =
                self.send("execute/sync", json!({ "script": script, "args": [selector, text] }));
            let id = found.ok()?.as_object()?.values().next()?.as_str()?.to_owned();
            self.send(&format!("element/{id}/click"), json!({})).ok()
        });
    }

    /// Presses a key for each character, wherever the focus is.
    pub fn press(&self, keys: &str) {
        let stroke = |key| ["keyDown", "keyUp"].map(|kind| json!({ "type": kind, "value": key }));
        let strokes = Vec::from_iter(keys.chars().flat_map(stroke));
        let keyboard = json!({ "type": "key", "id": "keyboard", "actions": strokes });
        self.send("actions", json!({ "actions": [keyboard] })).unwrap();
    }

    /// From now on it is a small phone, set to dark colours.
    pub fn become_dark_phone(&self) {
        let screen = json!({ "width": 360, "height": 740, "deviceScaleFactor": 1, "mobile": true });
        let dark = json!({ "features": [{ "name": "prefers-color-scheme", "value": "dark" }] });
        for (name, params) in [("setDeviceMetricsOverride", screen), ("setEmulatedMedia", dark)] {
            let call = json!({ "cmd": format!("Emulation.{name}"), "params": params });
            self.send("goog/cdp/execute", call).unwrap();
        }
    }

    /// Fails if a script has thrown, or the page has broken its own content security policy.
    #[track_caller]
    pub fn assert_no_script_errors(&self) {
        let log = self.send("se/log", json!({ "type": "browser" })).unwrap();
        let errors = log.as_array().unwrap().iter().filter(|line| line["source"] != "network");
        assert_eq!(Vec::from_iter(errors), Vec::<&Value>::new());
    }

    fn send(&self, path: &str, body: Value) -> Result<Value, String> {
        let request = format!("POST /session/{}/{path}", self.session);
        let answer = web(self.port, &request, &[], &body.to_string()).ok_or("no answer")?;
        if answer.status == 200 { Ok(answer.json()["value"].take()) } else { Err(answer.body) }
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let script = json!({ "script": "return document.body.innerText", "args": [] });
            eprintln!("\n──── page\n{:?}", self.send("execute/sync", script));
            eprintln!("{:?}", self.send("se/log", json!({ "type": "browser" })));
        }
        web(self.port, &format!("DELETE /session/{}", self.session), &[], "");
    }
}
