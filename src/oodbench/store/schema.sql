-- Facts about the whole study: format_version, name, select (the default rule), plugins (files),
-- accepted_edits (hashes of plugins' code), compare (the spec's question, as JSON),
-- imported_from (the source of an import), waiting_cells (how many are still to be prepared).
CREATE TABLE study (key VARCHAR PRIMARY KEY, value VARCHAR);

CREATE TABLE cells (
    cell_id VARCHAR PRIMARY KEY,
    position INTEGER,                       -- order in the spec
    dataset VARCHAR NOT NULL,               -- this and the next four are labels
    test_domain VARCHAR NOT NULL,
    model VARCHAR NOT NULL,
    algorithm VARCHAR NOT NULL,
    optimizer VARCHAR NOT NULL,
    variant VARCHAR NOT NULL DEFAULT '',    -- the grid point: 'train.batch_size=192'
    held_out VARCHAR[],                     -- every domain kept out of training
    auxiliary BOOLEAN NOT NULL DEFAULT false, -- a held-out pair, run only for leave-one-out
    adaptive BOOLEAN,                       -- the optimizer's family; NULL if it has none
    search VARCHAR,                         -- smac, hyperband, random or none
    budget INTEGER,                         -- trials asked for, per seed
    seeds BIGINT[],
    val_metric VARCHAR,
    id_metric VARCHAR,
    ood_metric VARCHAR,
    higher_is_better BOOLEAN NOT NULL DEFAULT true, -- of the OOD score
    classes INTEGER,                        -- NULL for regression
    data_id VARCHAR,                        -- the same for cells that must read the same data
    data_fingerprint VARCHAR,               -- of that data, as split for seed 0
    space JSON,                             -- {"optimizer.lr": {"low", "high", "log"} or {"choices"}}
    definition JSON,                        -- all that decides its trials, by dotted key
    grid JSON NOT NULL DEFAULT '{}',        -- the grid point's values: {"train.batch_size": 192}
    class_names JSON,                       -- a list, by class number; NULL if they have none
    score_splits JSON,                      -- {"val", "id", "ood"}: the splits of metrics that each
                                            -- score averages; "pooled": those that join their rows
    select_before_penalty BOOLEAN NOT NULL DEFAULT false, -- steps before penalty_from may be selected
    unlabeled BOOLEAN NOT NULL DEFAULT false, -- algorithms may see unscored inputs of the held-out domain
    ran_in_format INTEGER NOT NULL DEFAULT 2 -- 1 if oodbench 0.1 trained it, under that release's defaults
);

-- How to read a cell's metrics. One that is not listed reads as the cell's OOD score does.
CREATE TABLE measures (
    cell_id VARCHAR NOT NULL,
    metric VARCHAR NOT NULL,
    higher_is_better BOOLEAN NOT NULL,
    unit VARCHAR NOT NULL                   -- 'share' lies in [0, 1] and is shown in percent
);

-- What was noticed before training, and belongs beside the results.
CREATE TABLE notes (
    cell_id VARCHAR,                        -- NULL for a cell that was left out
    kind VARCHAR NOT NULL,                  -- such as 'unseen-classes', 'repeated-rows' or 'left-out'
    message VARCHAR NOT NULL
);

CREATE TABLE splits (
    cell_id VARCHAR NOT NULL,
    seed BIGINT NOT NULL,
    split VARCHAR NOT NULL,                 -- as in metrics; '<domain>/in' and '<domain>/out' for domains
    role VARCHAR NOT NULL,                  -- train, val, test, oracle or extra
    domain VARCHAR,
    size BIGINT,
    published BIGINT,                       -- the size that the benchmark states, if it does
    majority DOUBLE                         -- accuracy of always predicting its commonest class
);

CREATE TABLE trials (
    trial_id VARCHAR PRIMARY KEY,
    cell_id VARCHAR NOT NULL,
    dataset VARCHAR NOT NULL,
    test_domain VARCHAR NOT NULL,
    model VARCHAR NOT NULL,
    algorithm VARCHAR NOT NULL,
    optimizer VARCHAR NOT NULL,
    variant VARCHAR NOT NULL DEFAULT '',
    seed BIGINT NOT NULL,
    number INTEGER NOT NULL,                -- from 0, in the order of proposal
    status VARCHAR NOT NULL CHECK (status IN ('running', 'done', 'diverged', 'pruned', 'failed')),
    params JSON,                            -- {"dataset", "model", "train", "optimizer", "algorithm"}
    seconds DOUBLE,
    final_stage VARCHAR NOT NULL DEFAULT 'final',
    penalty_from BIGINT,                    -- first step of the final stage under the full penalty
    rungs JSON,                             -- what Hyperband was told, by ninths of the steps
    fingerprint VARCHAR,                    -- of the data, as split for this seed
    versions JSON,
    device VARCHAR,
    "precision" VARCHAR,
    error VARCHAR,
    updates BIGINT,                         -- optimizer steps of all its stages, shared ones included
    gradients BIGINT,                       -- backward passes over a batch that those steps took
    micro_batch INTEGER,                    -- rows a pass, if memory forced fewer than the spec's
    weights_digest VARCHAR                  -- the SHA-256 of its weights.safetensors
);

-- Step n is the model after update n, counting from 0.
CREATE TABLE metrics (
    trial_id VARCHAR NOT NULL,
    stage VARCHAR NOT NULL,
    step BIGINT NOT NULL,
    split VARCHAR NOT NULL,
    metric VARCHAR NOT NULL,
    value DOUBLE
);

-- What the dataset's protocol makes of each checkpoint's metrics.
CREATE TABLE scores (
    trial_id VARCHAR NOT NULL,
    stage VARCHAR NOT NULL,
    step BIGINT NOT NULL,
    val_score DOUBLE,                       -- NULL if the protocol has no validation set
    id_score DOUBLE,
    ood_score DOUBLE,
    train_score DOUBLE,
    oracle_score DOUBLE,                    -- on the held-out domain's own validation part
    -- The first two again, on each half of the validation rows: select on one, and score the other.
    -- NULL where the ID score has rows of its own.
    val_score_a DOUBLE,
    val_score_b DOUBLE,
    id_score_a DOUBLE,
    id_score_b DOUBLE
);

-- Each test row under the selected checkpoint of each search's best trial.
CREATE TABLE predictions (
    trial_id VARCHAR NOT NULL,
    step BIGINT NOT NULL,
    split VARCHAR NOT NULL,
    "row" BIGINT NOT NULL,                  -- its position in the dataset, whatever the seed
    target DOUBLE,                          -- a class's number, or a value
    prediction DOUBLE,
    confidence FLOAT,                       -- the probability of the predicted class
    score DOUBLE,                           -- 1 if right and 0 if wrong, or the squared error
    entity BIGINT,                          -- rows of one patient or user share it
    "group" BIGINT                          -- its position among the groups, if they do not overlap
);

CREATE VIEW checkpoints AS
SELECT trial_id, step, val_score, id_score, ood_score, train_score, oracle_score
FROM scores JOIN trials USING (trial_id)
WHERE stage = final_stage;
