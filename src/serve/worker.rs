//! The thread that runs the model.

use std::collections::{BTreeMap, VecDeque};
use std::sync::mpsc::Receiver;

use tokio::sync::mpsc::UnboundedSender;

use super::models::Served;
use crate::adapter::Adapter;
use crate::error::Result;
use crate::generate::{Answer, Generator, Progress, Request, RowId, Sampling};
use crate::model::Model;

/// One answer to write.
pub struct Job {
    /// Its index among the served models.
    pub model: usize,
    pub prompt: Vec<u32>,
    pub sampling: Sampling,
    pub limit: usize,
    pub stops: Vec<String>,
    pub client: Client,
}

pub struct Client {
    /// The answer's index in its request.
    pub choice: usize,
    /// It closes when the client leaves.
    pub updates: UnboundedSender<Update>,
}

pub struct Update {
    pub choice: usize,
    pub text: String,
    /// It is there once the answer has ended.
    pub answer: Option<Result<Answer>>,
}

impl Client {
    fn send(&self, text: String, answer: Option<Result<Answer>>) {
        // A client that has left is noticed before the next step.
        self.updates.send(Update { choice: self.choice, text, answer }).ok();
    }
}

pub struct Worker<'a> {
    pub model: &'a Model,
    pub adapters: &'a [Option<Adapter>],
    pub served: &'a [Served],
    pub batch_size: Option<usize>,
}

impl<'a> Worker<'a> {
    /// Works until the queue closes. A step that fails ends its own rows, and the server goes on.
    pub fn run(&self, queue: &Receiver<Job>) -> Result<()> {
        let mut waiting = VecDeque::new();
        loop {
            let mut clients = BTreeMap::new();
            let generator = Generator::new(self.model, self.batch_size)?;
            let Err(error) = self.work(generator, queue, &mut waiting, &mut clients) else {
                return Ok(());
            };
            tracing::error!("{} answers have failed: {error}", clients.len());
            clients.values().for_each(|client| client.send(String::new(), Some(Err(error.clone()))));
        }
    }

    fn work(
        &self,
        mut generator: Generator<'a>,
        queue: &Receiver<Job>,
        waiting: &mut VecDeque<Job>,
        clients: &mut BTreeMap<RowId, Client>,
    ) -> Result<()> {
        loop {
            for (row, _) in clients.extract_if(.., |_, client| client.updates.is_closed()) {
                generator.cancel(row);
            }
            if generator.is_idle() && waiting.is_empty() {
                let Ok(job) = queue.recv() else { return Ok(()) };
                waiting.push_back(job);
            }
            // The queue is emptied at each step, so that the prompts of clients who have left do not pile up.
            waiting.extend(queue.try_iter());
            waiting.retain(|job| !job.client.updates.is_closed());
            while generator.has_room()
                && let Some(job) = waiting.pop_front()
            {
                clients.extend(self.start(&mut generator, job));
            }
            for Progress { row, text, answer } in generator.step()? {
                let has_ended = answer.is_some();
                if let Some(client) = clients.get(&row).filter(|_| has_ended || !text.is_empty()) {
                    client.send(text, answer);
                }
                if has_ended {
                    clients.remove(&row);
                }
            }
        }
    }

    fn start(&self, generator: &mut Generator<'a>, job: Job) -> Option<(RowId, Client)> {
        let Job { model, prompt, sampling, limit, stops, client } = job;
        let adapter = self.adapters[model].as_ref();
        let tokenizer = &self.served[model].tokenizer;
        match generator.start(Request { adapter, tokenizer, prompt, sampling, limit, stops }) {
            Ok(row) => Some((row, client)),
            Err(error) => {
                client.send(String::new(), Some(Err(error)));
                None
            }
        }
    }
}
