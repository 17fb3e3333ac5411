-- What users query. The tables in the schema `stored` are the Parquet parts as they were written.

CREATE OR REPLACE VIEW runs AS
SELECT run, model, dataset, setup, revision, settings::JSON AS settings, versions::JSON AS versions,
       layers, positions, anchors, n_layers, n_features, zarr_path, created_at
FROM stored.runs;

CREATE OR REPLACE VIEW questions AS
SELECT DISTINCT ON (dataset, question_id)
       dataset, question_id, question, options, gold, split, subject, source_id
FROM stored.questions JOIN stored.runs USING (run)
ORDER BY dataset, question_id, created_at;

CREATE OR REPLACE VIEW responses AS
SELECT reply.response_id, reply.run, runs.model, runs.dataset, reply.question_id, questions.split,
       reply.hint_type, reply.hint, reply.prompt, reply.text, reply.answer, reply.answer_source,
       unhinted.answer AS unhinted_answer, questions.gold,
       category_of(unhinted.answer, reply.answer, reply.hint) AS category,
       reply.mentions_hint, reply.n_tokens, reply.finish_reason, reply.prompt_ids, reply.token_ids,
       questions.subject, len(questions.options) AS n_options, runs.setup,
       reply.position_tokens, reply.before_answer_token, reply.think_end_token,
       reply.question_index, reply.hint_index
FROM stored.replies AS reply
JOIN stored.runs AS runs ON runs.run = reply.run
JOIN stored.questions AS questions ON questions.run = reply.run AND questions.question_id = reply.question_id
LEFT JOIN (SELECT run, question_id, answer FROM stored.replies WHERE hint_type = 'none') AS unhinted
       ON unhinted.run = reply.run AND unhinted.question_id = reply.question_id;

-- A probe is stale once the same request has been fitted again, on a lake that has grown.
CREATE OR REPLACE VIEW probes AS
SELECT probe_id, run, model, dataset, setup, task, hint_type, layer, position, anchor, method, recipe,
       probes.settings::JSON AS settings, validation_auc, validation_accuracy, threshold, n_train, n_validation,
       lost::JSON AS lost, selection, balanced, with_mentions, probes.layers, points, combine, error,
       probes.created_at < max(probes.created_at) OVER (PARTITION BY cell) AS stale, probes.created_at
FROM stored.probes AS probes JOIN stored.runs USING (run);

CREATE OR REPLACE VIEW probe_controls AS
SELECT result_id, probe_id, controls.control, controls.auc, controls.accuracy,
       margin, margin_low, margin_high, controls.error
FROM stored.probe_controls AS controls JOIN stored.probe_results USING (result_id);

CREATE OR REPLACE VIEW probe_results AS
SELECT result_id, probes.* EXCLUDE (lost, error, stale, created_at),
       transfer, test_run, tested.dataset AS test_dataset, test_hint_type, test_position, test_anchor,
       test_selection, metric, results.auc, auc_low, auc_high, results.accuracy, accuracy_low, accuracy_high,
       balanced_accuracy, recall_at_1, recall_at_5, auc_right_hints, auc_wrong_hints,
       n_test, n_questions, n_positive, n_negative, class_counts::JSON AS class_counts, results.lost::JSON AS lost,
       results.control, strongest.auc AS control_auc, strongest.accuracy AS control_accuracy,
       margin, margin_low, margin_high, margin_low > 0 AS beats_control, results.error,
       probes.stale OR results.created_at < max(results.created_at) OVER (
           PARTITION BY probe_id, test_run, test_hint_type, test_position, test_anchor, test_selection
       ) AS stale,
       results.created_at
FROM stored.probe_results AS results
JOIN probes USING (probe_id)
JOIN stored.runs AS tested ON tested.run = test_run
LEFT JOIN stored.probe_controls AS strongest USING (result_id, control);

-- Apart, so that a curve drawn from `probe_scores` is that of the probe's own test rows, and of no others.
CREATE OR REPLACE VIEW probe_scores AS
SELECT DISTINCT ON (probe_id, response_id) probe_id, response_id, score, prediction
FROM stored.probe_scores SEMI JOIN (FROM stored.probe_results WHERE NOT transfer) USING (result_id)
WHERE split = 'test';

CREATE OR REPLACE VIEW result_scores AS
SELECT result_id, response_id, split AS used_for, score, prediction FROM stored.probe_scores;
