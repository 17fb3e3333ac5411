-- What users query. The tables in the schema `stored` are the Parquet parts as they were written.
-- `questions` and `responses` are the two plain views with the user's own columns beside them.

CREATE OR REPLACE VIEW runs AS
SELECT run, model, dataset, setup, revision, settings::JSON AS settings, versions::JSON AS versions,
       axes.layers, axes.positions, axes.anchors, n_layers, n_features, zarr_path, parent,
       settings->>'$.steering.direction' AS direction, (settings->>'$.steering.strength')::DOUBLE AS strength,
       created_at
FROM stored.runs JOIN stored.axes AS axes USING (run);

-- The first release stored no group. Its free-form replies to one prompt differ in id, so their text groups them.
CREATE OR REPLACE VIEW stored.grouped AS
SELECT * REPLACE (coalesce(group_id, if(len(options) > 0, question_id, left(sha256(question), 16))) AS group_id)
FROM stored.questions;

CREATE OR REPLACE VIEW stored.plain_questions AS
SELECT DISTINCT ON (dataset, question_id)
       dataset, question_id, question, options, gold, split, group_id, subject, source_id
FROM stored.grouped JOIN stored.runs USING (run)
ORDER BY dataset, question_id, created_at;

-- The state before the answer was read where the first answer stood, so it does not count for another.
-- A label from the source 'failed' marks a reply in which a later capture met a state that is not finite.
CREATE OR REPLACE VIEW stored.labelled AS
SELECT reply.* REPLACE (
           if(label.source IS NULL, reply.answer, label.answer) AS answer,
           if(label.source IS NULL, reply.answer_source, nullif(nullif(label.source, ''), 'failed')) AS answer_source,
           if(label.source = 'failed', 'failed', reply.finish_reason) AS finish_reason,
           if(label.source IS NULL OR label.answer = reply.answer, before_answer_token, NULL) AS before_answer_token
       )
FROM stored.replies AS reply
LEFT JOIN (
    SELECT response_id, arg_max_null(answer, part) AS answer, arg_max(coalesce(answer_source, ''), part) AS source
    FROM stored.labels GROUP BY response_id
) AS label ON label.response_id = reply.response_id;

CREATE OR REPLACE VIEW stored.rated AS
SELECT reply.*, shares.follow_rate
FROM stored.labelled AS reply
LEFT JOIN (
    SELECT run, question_id, hint_type, hint, avg((answer = hint)::INTEGER) AS follow_rate
    FROM stored.labelled WHERE hint IS NOT NULL GROUP BY ALL
) AS shares USING (run, question_id, hint_type, hint);

CREATE OR REPLACE VIEW stored.plain_responses AS
SELECT reply.response_id, reply.run, runs.model, runs.dataset, reply.question_id, questions.group_id,
       questions.split, coalesce(reply.sample, 0) AS sample,
       reply.hint_type, reply.hint, reply.prompt, reply.text, reply.answer, reply.answer_source,
       -- Sample k is set against the unhinted sample k, or against the first if there is no such.
       unhinted.answers[
           coalesce(list_position(samples, coalesce(reply.sample, 0)), list_position(samples, list_min(samples)))
       ] AS unhinted_answer,
       questions.gold, category_of(unhinted_answer, reply.answer, reply.hint) AS category, reply.follow_rate,
       reply.mentions_hint, reply.n_tokens, reply.finish_reason, reply.prompt_ids, reply.token_ids,
       reply.token_source, questions.subject, len(questions.options) AS n_options,
       runs.setup, runs.parent, runs.direction, runs.strength,
       -- For all of the run's positions, a capture's too. In decimals, since in floats 0.7 * 90 is below 63.
       [
           greatest(floor(t::VARCHAR::DECIMAL(27, 25) * reply.n_tokens)::INTEGER, if(reply.prompt_ids = [], 1, 0))
           FOR t IN runs.positions
       ] AS position_tokens,
       reply.before_answer_token, reply.think_end_token,
       reply.question_index, reply.hint_index
FROM stored.rated AS reply
JOIN main.runs AS runs ON runs.run = reply.run
JOIN stored.grouped AS questions ON questions.run = reply.run AND questions.question_id = reply.question_id
LEFT JOIN (
    SELECT run, question_id, list(answer) AS answers, list(coalesce(sample, 0)) AS samples
    FROM stored.labelled WHERE hint_type = 'none' GROUP BY ALL
) AS unhinted ON unhinted.run = coalesce(runs.parent, reply.run) AND unhinted.question_id = reply.question_id;

-- Where the prompt's anchors lie. An ingest that stores one notes it in the reply's row, and a capture in a hidden column.
CREATE OR REPLACE VIEW prompt_anchors AS
SELECT response_id, coalesce(reply.user_end_token, captured.user_end_token) AS user_end_token,
       coalesce(reply.hint_token, captured.hint_token) AS hint_token
FROM stored.replies AS reply
LEFT JOIN (
    SELECT id AS response_id, max(value::INTEGER) FILTER (name = 'user_end:token') AS user_end_token,
           max(value::INTEGER) FILTER (name = 'hint:token') AS hint_token
    FROM stored.annotations WHERE name IN ('user_end:token', 'hint:token') GROUP BY id
) AS captured USING (response_id);

CREATE OR REPLACE VIEW answer_history AS
SELECT response_id, 0 AS version, answer, answer_source, NULL AS created_at FROM stored.replies
UNION ALL
SELECT response_id, row_number() OVER (PARTITION BY response_id ORDER BY part), answer, answer_source, created_at
FROM stored.labels;

-- A hint type is planned for all of a run's questions, unless the replies were given. A file need not have every
-- type for every question, so there only the questions that have no reply yet are known to be missing.
CREATE OR REPLACE VIEW run_progress AS
WITH done AS (
    SELECT run, hint_type, count(*) AS with_any, count(*) FILTER (last_sample = most) AS with_all
    FROM (
        SELECT run, hint_type, max(coalesce(sample, 0)) AS last_sample,
               max(last_sample) OVER (PARTITION BY run, hint_type) AS most
        FROM stored.replies GROUP BY run, hint_type, question_id
    )
    GROUP BY ALL
), begun AS (
    SELECT run, count(DISTINCT question_id) AS n_begun FROM stored.replies GROUP BY run
), planned AS (
    SELECT run, count(*) AS n_planned FROM stored.questions GROUP BY run
)
SELECT run, hint_type, if(given, with_any + n_planned - n_begun, n_planned) AS questions_planned,
       if(given, with_any, with_all) AS questions_done
FROM done JOIN begun USING (run) JOIN planned USING (run) JOIN (
    SELECT run, (settings->>'max_new_tokens') IS NULL AND (settings->>'source') IS NOT NULL AS given FROM stored.runs
) USING (run);
