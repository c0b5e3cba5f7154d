//! Answers that are printed as they come.

use std::io::{self, Write};

use serde_json::Value;

use super::questions::unreadable;
use super::voice::Voice;
use crate::cli::console::{print, print_answer};
use crate::data::Prompter;
use crate::error::Result;
use crate::generate::{Answer, Generator, Sampling};
use crate::model::Architecture;

/// The earlier questions, each with its answer.
type History = Vec<[Value; 2]>;

pub struct Terminal<'a> {
    pub generator: Generator<'a>,
    pub voices: &'a [Voice<'a>],
    pub architecture: &'a Architecture,
}

impl<'a> Terminal<'a> {
    pub fn answer(&mut self, prompt: &[u32], sampling: Sampling) -> Result<()> {
        self.voices.iter().try_for_each(|voice| self.say(voice, prompt, sampling.with(0)).map(drop))
    }

    fn say(&mut self, voice: &Voice<'a>, prompt: &[u32], sampling: Sampling) -> Result<Answer> {
        print(voice.heading)?;
        let answer = self.generator.answer(voice.request(prompt, sampling), print_answer)?;
        print("\n")?;
        match answer.tokens.len() {
            _ if answer.stopped => {}
            count if count < voice.limit => tracing::warn!("the answer was cut at the model's last position"),
            count => tracing::warn!("the answer was cut at {count} tokens; see --max-new-tokens"),
        }
        Ok(answer)
    }

    pub fn converse(&mut self, prompter: &Prompter, sampling: Sampling) -> Result<()> {
        tracing::info!(
            "{}; Ctrl-D ends",
            match prompter.prompting.chat {
                true => "the conversation keeps its history, and /clear starts a new one",
                false => "this model is prompted with plain text, so each line is continued by itself",
            }
        );
        let mut histories = vec![History::new(); self.voices.len()];
        for round in 0.. {
            write!(io::stderr(), "> ").ok();
            let Some(line) = io::stdin().lines().next().transpose().map_err(unreadable)? else { break };
            match line.trim() {
                "" => {}
                "/clear" => histories.iter_mut().for_each(History::clear),
                _ => self.reply(prompter, &mut histories, &line, sampling.with(round))?,
            }
        }
        writeln!(io::stderr()).ok();
        Ok(())
    }

    /// A question that cannot be asked is reported, and the conversation goes on.
    fn reply(
        &mut self,
        prompter: &Prompter,
        histories: &mut [History],
        question: &str,
        sampling: Sampling,
    ) -> Result<()> {
        for (voice, history) in self.voices.iter().zip(histories) {
            let prompt = match self.prompt(prompter, history, question, voice.limit) {
                Err(error) if error.is_bad_input() => {
                    tracing::error!("{error}");
                    break;
                }
                prompt => prompt?,
            };
            let answer = self.say(voice, &prompt, sampling)?;
            if prompter.prompting.chat {
                history.push(prompter.round(question, &answer.text));
            }
        }
        Ok(())
    }

    /// Forgets the oldest rounds that would leave no room for an answer of `limit` tokens.
    fn prompt(
        &self,
        prompter: &Prompter,
        history: &mut History,
        question: &str,
        limit: usize,
    ) -> Result<Vec<u32>> {
        let positions = self.architecture.context_length();
        let room = positions - limit.min(positions / 2);
        let mut prompt = prompter.typed(history, question)?;
        while prompt.len() > room && !history.is_empty() {
            tracing::warn!("the model has {positions} positions, so the oldest round is forgotten");
            history.remove(0);
            prompt = prompter.typed(history, question)?;
        }
        self.architecture.check_prompt(&prompt)?;
        Ok(prompt)
    }
}
