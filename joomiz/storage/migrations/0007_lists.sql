-- What keeps the lists of requests, fleet jobs and fleet events from slowing with history. storage/sifting.py explains
-- how they are read. Each strand's expression must be the one that the table's module describes. The columns that it
-- is made of follow it, or PostgreSQL would fetch each row that it counts.

CREATE INDEX requests_strands ON requests (
    (site || ' ' || environment || ' ' || request_type), (status || ''),
    site, environment, request_type, status);
CREATE INDEX requests_strands_of_creator ON requests (
    (created_by || ' ' || site || ' ' || environment || ' ' || request_type), (status || ''),
    created_by, site, environment, request_type, status);

-- The first 24 characters of each suffix of a request's folded name. Any part of the name begins one of them.
CREATE TABLE request_suffixes (suffix TEXT NOT NULL, id TEXT NOT NULL, PRIMARY KEY (suffix, id)) WITHOUT ROWID;
INSERT INTO request_suffixes
WITH RECURSIVE suffixes (suffix, id) AS (
    SELECT folded_name, id FROM requests WHERE folded_name <> ''
    UNION ALL
    SELECT substr(suffix, 2), id FROM suffixes WHERE length(suffix) > 1
)
SELECT DISTINCT substr(suffix, 1, 24), id FROM suffixes ORDER BY 1, 2;

-- The fleet's lists break ties by rising id in both directions, so each direction takes an index.
CREATE INDEX fleet_jobs_status_rising ON fleet_jobs (status, id);
CREATE INDEX fleet_jobs_status_falling ON fleet_jobs (status DESC, id);
CREATE INDEX fleet_jobs_command_rising ON fleet_jobs (command_id, id);
CREATE INDEX fleet_jobs_command_falling ON fleet_jobs (command_id DESC, id);
CREATE INDEX fleet_jobs_by_command ON fleet_jobs (command_id, created_at, id);
CREATE INDEX fleet_jobs_strands ON fleet_jobs (
    (scope_id || ' ' || command_id), (status || ''),
    scope_id, command_id, status);

-- A job once for each of its instances, with what a list of jobs filters by.
CREATE TABLE fleet_targets (
    id TEXT NOT NULL,
    instance_id TEXT NOT NULL,
    scope_id TEXT NOT NULL,
    command_id TEXT NOT NULL,
    status TEXT NOT NULL,
    PRIMARY KEY (id, instance_id)
) WITHOUT ROWID;
INSERT INTO fleet_targets
SELECT DISTINCT job_id, instance_id, scope_id, command_id, status
FROM fleet_items JOIN fleet_jobs ON fleet_jobs.id = job_id;
CREATE INDEX fleet_targets_strands ON fleet_targets (
    (instance_id || ' ' || scope_id || ' ' || command_id), (status || ''),
    instance_id, scope_id, command_id, status);

CREATE INDEX fleet_audit_action_rising ON fleet_audit (action, id, at);
CREATE INDEX fleet_audit_action_falling ON fleet_audit (action DESC, id, at);
CREATE INDEX fleet_audit_result_rising ON fleet_audit (result, id, at);
CREATE INDEX fleet_audit_result_falling ON fleet_audit (result DESC, id, at);
CREATE INDEX fleet_audit_ids_of_week ON fleet_audit ((at / 604800000), (id || ''));
CREATE INDEX fleet_audit_strands ON fleet_audit (
    (result || ' ' || scope_id || ' ' || coalesce(command_id, '')), (at + 0),
    result, scope_id, command_id, at);
CREATE INDEX fleet_audit_strands_of_person ON fleet_audit (
    (person_id || ' ' || result || ' ' || scope_id || ' ' || coalesce(command_id, '')), (at + 0),
    person_id, result, scope_id, command_id, at);
CREATE INDEX fleet_audit_strands_of_instance ON fleet_audit (
    (instance_id || ' ' || coalesce(person_id, '') || ' ' || result || ' ' || scope_id || ' ' || coalesce(command_id, '')), (at + 0),
    instance_id, person_id, result, scope_id, command_id, at);

ALTER TABLE environments ADD COLUMN failing BOOLEAN NOT NULL DEFAULT FALSE;
UPDATE environments SET failing = TRUE
WHERE (SELECT status FROM runs WHERE runs.id = last_run_id) IN ('failed', 'partially_applied', 'abandoned');

-- With environments_running, these find what needs attention. A plain apply writes none of them.
CREATE INDEX environments_failing ON environments (application_id) WHERE failing;
CREATE INDEX environments_drifted ON environments (application_id) WHERE drifted <> '[]';
CREATE INDEX environments_held ON environments (application_id) WHERE request_id IS NOT NULL;
