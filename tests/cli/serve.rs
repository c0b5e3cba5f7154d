//! `peft serve`, asked over HTTP on a port of its own.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};

use reqwest::blocking::{Client, RequestBuilder};
use serde_json::{Value, json};

use crate::workspace::Workspace;

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

struct Server {
    child: Child,
    address: String,
    client: Client,
}

impl Server {
    fn start(workspace: &Workspace, more: &str) -> Self {
        let mut child =
            workspace.command(&format!("serve --port 0 {more}")).stderr(Stdio::piped()).spawn().unwrap();
        let mut log = BufReader::new(child.stderr.as_mut().unwrap()).lines().map(Result::unwrap);
        let line = log.find(|line| line.starts_with("serving")).unwrap();
        let address = line.split_once("http://").unwrap().1.strip_suffix("/v1").unwrap().to_owned();
        Self { child, address, client: Client::builder().no_proxy().timeout(None).build().unwrap() }
    }

    fn get(&self, path: &str) -> RequestBuilder {
        self.client.get(format!("http://{}{path}", self.address))
    }

    fn post(&self, path: &str, body: impl ToString) -> RequestBuilder {
        let request = self.client.post(format!("http://{}{path}", self.address));
        request.header("content-type", "application/json").body(body.to_string())
    }

    fn ask(&self, path: &str, body: &Value) -> Value {
        let (status, reply) = outcome(self.post(path, body));
        assert_eq!(status, 200, "{reply}");
        reply
    }

    fn stream(&self, path: &str, body: &Value) -> Vec<Value> {
        let text = self.post(path, with(body, json!({ "stream": true }))).send().unwrap().text().unwrap();
        let mut events = Vec::from_iter(text.lines().filter_map(|line| line.strip_prefix("data: ")));
        assert_eq!(events.pop(), Some("[DONE]"));
        events.into_iter().map(|event| serde_json::from_str(event).unwrap()).collect()
    }

    /// A connection that has sent a request whose body has `missing` more bytes.
    fn begin(&self, path: &str, body: &str, missing: usize) -> TcpStream {
        let mut connection = TcpStream::connect(&self.address).unwrap();
        let headers = format!(
            "Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {}",
            body.len() + missing
        );
        write!(connection, "POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}").unwrap();
        connection
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.child.kill().and_then(|()| self.child.wait()).ok();
    }
}

fn outcome(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().unwrap();
    (response.status().as_u16(), serde_json::from_str(&response.text().unwrap()).unwrap())
}

fn with(body: &Value, more: Value) -> Value {
    body.as_object().unwrap().clone().into_iter().chain(more.as_object().unwrap().clone()).collect()
}

fn question(model: &str, text: &str) -> Value {
    json!({ "model": model, "messages": [{ "role": "user", "content": text }], "temperature": 0, "max_tokens": 8 })
}

fn joined(chunks: &[Value], pointer: &str) -> String {
    chunks.iter().filter_map(|chunk| chunk.pointer(pointer)?.as_str()).collect()
}

#[test]
fn each_adapter_answers_as_generate_does_alone_and_among_many_clients() {
    let workspace = Workspace::new();
    for (run, answer) in [("tea", "tea "), ("ale", "ale, ")] {
        workspace.write(
            "taught.json",
            json!([{ "system": run, "question": "Hi", "answer": answer.repeat(20) }]).to_string(),
        );
        workspace.train(&format!("data.train=taught.json train.max_steps=10 train.output_dir=runs/{run}"));
    }
    let server = &Server::start(&workspace, "--from runs/tea runs/ale --batch-size 6");
    assert_eq!(joined(outcome(server.get("/v1/models")).1["data"].as_array().unwrap(), "/id"), "teaale");
    assert_eq!(outcome(server.get("/v1/models/ale")).1["object"], "model");

    workspace.write("asked.txt", "Hi\n");
    for model in ["tea", "ale"] {
        let line =
            format!("generate --from runs/{model} --input asked.txt --max-new-tokens 8 --top-k 30 --seed 5");
        let want: Value = serde_json::from_str(&workspace.run(&line)).unwrap();
        let body = with(
            &question(model, "Hi"),
            json!({ "temperature": null, "top_k": 30, "seed": 5, "presence_penalty": 0 }),
        );
        let reply = server.ask(CHAT, &body);
        assert_eq!(reply["choices"][0]["message"], json!({ "role": "assistant", "content": want["answer"] }));
        assert_eq!(reply["choices"][0]["finish_reason"], "length");
        assert_eq!(
            [&reply["usage"]["prompt_tokens"], &reply["usage"]["completion_tokens"]],
            [&want["prompt_tokens"], &json!(8)]
        );

        let chunks =
            server.stream(CHAT, &with(&body, json!({ "stream_options": { "include_usage": true } })));
        assert_eq!(joined(&chunks, "/choices/0/delta/content"), want["answer"]);
        assert_eq!(joined(&chunks, "/choices/0/finish_reason"), "length");
        assert_eq!(chunks[chunks.len() - 1]["usage"], reply["usage"]);
    }

    let body_of = |client: usize| {
        let asked = question(["tea", "ale"][client % 2], &"Hi ".repeat(1 + client % 5));
        with(&asked, json!({ "temperature": client % 3, "seed": client, "n": 1 + client % 2 }))
    };
    let alone = Vec::from_iter((0..24).map(|client| server.ask(CHAT, &body_of(client))["choices"].clone()));
    assert_ne!(alone[1][0]["message"], alone[1][1]["message"]);
    std::thread::scope(|scope| {
        for (client, want) in alone.iter().enumerate() {
            scope.spawn(move || assert_eq!(server.ask(CHAT, &body_of(client))["choices"], *want));
            scope.spawn(move || server.begin(CHAT, &body_of(client).to_string(), 0));
        }
    });

    let body = json!({ "model": "tea", "prompt": ["tea", [5, 6, 7]], "temperature": 2, "seed": 1 });
    let reply = server.ask(COMPLETIONS, &body);
    assert_eq!([&reply["object"], &reply["choices"][1]["index"]], [&json!("text_completion"), &json!(1)]);
    let text = reply["choices"][0]["text"].as_str().unwrap();
    let (at, stop) = text.char_indices().rfind(|(at, c)| text.find(*c) == Some(*at) && c.is_ascii()).unwrap();
    let chunks = server.stream(COMPLETIONS, &with(&body, json!({ "prompt": "tea", "stop": stop })));
    assert_eq!(
        [joined(&chunks, "/choices/0/text"), joined(&chunks, "/choices/0/finish_reason")],
        [&text[..at], "stop"]
    );
}

#[test]
fn reasoning_and_calls_come_in_their_own_fields() {
    let workspace = Workspace::new();
    let template = "{{ tools | tojson if tools }}\
        {% for m in messages %}<|im_start|>{% if m.role == 'assistant' %}[{{ m.reasoning_content }}]{% endif %}{{ m.content }}\
        {% for c in m.tool_calls or [] %}@{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>\
        {% endfor %}{{ '<|im_start|>' if add_generation_prompt }}";
    workspace.write("llama/chat_template.jinja", template);
    let tools = json!([{ "type": "function", "function": { "name": "f" } }]);
    let function = json!({ "name": "f", "arguments": r#"{"n":2}"# });
    let calling = json!({ "role": "assistant", "reasoning_content": "hm", "content": "ok", "tool_calls": [{ "type": "function", "function": function }] });
    let row = json!({ "messages": [{ "role": "user", "content": "Hi" }, calling], "tools": tools });
    workspace.write("taught.jsonl", row.to_string());
    workspace.train("data.train=taught.jsonl lora.r=16 train.max_steps=120");

    let server = Server::start(&workspace, "--from run");
    let body = with(&question("run", "Hi"), json!({ "tools": tools, "max_tokens": 40 }));
    let choice = &server.ask(CHAT, &body)["choices"][0];
    let message = &choice["message"];
    assert_eq!(
        [&message["reasoning_content"], &message["content"], &choice["finish_reason"]],
        ["hm", "ok", "tool_calls"]
    );
    assert_eq!(message["tool_calls"][0]["function"], function);

    let chunks = server.stream(CHAT, &body);
    let parts = [
        "delta/reasoning_content",
        "delta/content",
        "delta/tool_calls/0/function/arguments",
        "finish_reason",
    ];
    assert_eq!(
        parts.map(|part| joined(&chunks, &format!("/choices/0/{part}"))),
        ["hm", "ok", r#"{"n":2}"#, "tool_calls"]
    );

    let result = json!({ "role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "4" });
    server.ask(CHAT, &with(&body, json!({ "messages": [row["messages"][0], message, result] })));
}

#[test]
fn a_client_that_leaves_frees_its_slot_and_its_place_in_the_queue() {
    let workspace = Workspace::new();
    // The model repeats one letter, so a request with no limit would keep the only slot for days.
    workspace.write("taught.json", json!([{ "question": "Hi", "answer": "a".repeat(200) }]).to_string());
    workspace.edit_json("llama/config.json", "max_position_embeddings", 1_000_000.into());
    workspace.train("data.train=taught.json train.max_steps=30");
    let server = Server::start(&workspace, "--from run --batch-size 1");
    let endless = with(&question("run", "Hi"), json!({ "max_tokens": null }));
    let mut streaming = server.begin(CHAT, &with(&endless, json!({ "stream": true })).to_string(), 0);
    streaming.read_exact(&mut [0; 2000]).unwrap();
    let mut waiting = Vec::from_iter((1..256).map(|_| server.begin(CHAT, &endless.to_string(), 0)));
    let status_of = |body: &str| outcome(server.post(CHAT, body)).0;
    while status_of("{}") != 429 {
        // A request that met this one in the queue was turned away, and is made up for.
        waiting.push(server.begin(CHAT, "", 1));
    }
    drop((streaming, waiting));
    while status_of("{}") == 429 {}
    assert_eq!(server.ask(CHAT, &question("run", "Hi"))["usage"]["completion_tokens"], 8);
}

#[test]
fn only_clients_with_the_right_to_it_are_answered() {
    let workspace = Workspace::new();
    let body = question("llama", "Hi");
    let open = Server::start(&workspace, "--from llama");
    for (name, value, status) in [
        ("origin", "http://example.test", 403),
        ("origin", "null", 403),
        ("sec-fetch-site", "cross-site", 403),
        ("host", "example.test:8000", 403),
        ("host", "localhost.example.test", 403),
        ("host", "localhost:1", 200),
    ] {
        assert_eq!(outcome(open.post(CHAT, &body).header(name, value)).0, status, "{value}");
        assert_eq!(outcome(open.get("/v1/models").header(name, value)).0, status, "{value}");
    }
    let form =
        open.client.post(format!("http://{}{CHAT}", open.address)).header("content-type", "text/plain");
    assert_eq!(outcome(form.body(body.to_string())).0, 415);

    let locked = Server::start(&workspace, "--from llama --api-key sesame");
    assert_eq!(outcome(locked.get("/v1/models")).1["error"]["code"], "invalid_api_key");
    assert_eq!(outcome(locked.post(CHAT, &body).bearer_auth("sesam")).0, 401);
    assert_eq!(outcome(locked.post(CHAT, &body).bearer_auth("sesame").header("host", "example.test")).0, 200);
    assert_eq!(outcome(locked.post(CHAT, &body).bearer_auth("sesame").header("origin", "null")).0, 403);
}

#[test]
fn bad_requests() {
    let workspace = Workspace::new();
    let server = Server::start(&workspace, "--from llama");
    let picture = json!({ "type": "image_url", "image_url": { "url": "data:," } });
    let changes = [
        json!({ "model": "gpt" }),
        json!({ "model": null }),
        json!({ "messages": [] }),
        json!({ "messages": "Hi" }),
        json!({ "messages": [{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "Well" }] }),
        json!({ "messages": [{ "role": "user", "content": [picture] }] }),
        json!({ "temperature": -1 }),
        json!({ "max_tokens": 0 }),
        json!({ "seed": 0.5 }),
        json!({ "n": 17 }),
        json!({ "stop": [""] }),
        json!({ "logprobs": true }),
        json!({ "frequency_penalty": 0.5 }),
        json!({ "response_format": { "type": "json_object" } }),
        json!({ "tool_choice": "required" }),
        json!({ "tools": [{ "type": "web_search" }] }),
        json!({ "reasoning_effort": "high" }),
        json!({ "temprature": 1 }),
    ];
    let mut requests = Vec::from_iter(
        changes.map(|change| (change.to_string(), server.post(CHAT, with(&question("llama", "Hi"), change)))),
    );
    let prompting = |prompt: Value| server.post(COMPLETIONS, json!({ "model": "llama", "prompt": prompt }));
    requests.extend([
        ("no JSON".to_owned(), server.post(CHAT, "{")),
        ("a long prompt".to_owned(), prompting(vec![5; 200_000].into())),
        ("an unknown token".to_owned(), prompting(json!([99_999]))),
        ("an empty prompt".to_owned(), prompting(json!([]))),
        ("another path".to_owned(), server.get("/v1/embeddings")),
        ("another method".to_owned(), server.get(CHAT)),
    ]);
    let shown = |(name, request): (String, RequestBuilder)| {
        let (status, reply) = outcome(request);
        format!("{name}\n{status} {reply}\n")
    };
    insta::assert_snapshot!(Vec::from_iter(requests.into_iter().map(shown)).join("\n"));

    // The refusal does not wait for the body.
    let mut start = [0; 12];
    server.begin(CHAT, "{", 2 << 20).read_exact(&mut start).unwrap();
    assert_eq!(&start, b"HTTP/1.1 413");
}

#[test]
fn refusals() {
    let workspace = Workspace::new();
    workspace.train("train.max_steps=1");
    workspace.train("train.max_steps=1 train.output_dir=nf4 model.quant=nf4");
    workspace.train("train.max_steps=1 train.output_dir=pissa lora.init_lora_weights=pissa");
    workspace.copy_fixture("mistral", "mistral");
    let lines = [
        "run --host 0.0.0.0",
        "run --host example",
        "run --api-key é",
        "run ./run",
        "run nf4",
        "run pissa",
        "run mistral",
        "run lora.r=2",
    ];
    let refusal = |line| format!("$ {line}\n{}", workspace.refuses(&format!("serve --port 0 --from {line}")));
    insta::assert_snapshot!(lines.map(refusal).join("\n"));
}
