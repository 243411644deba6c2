PRAGMA application_id = 1953460273;
BEGIN TRANSACTION;
CREATE TABLE files (path, stamp, origin, last, PRIMARY KEY (path, stamp))
WITHOUT ROWID;
INSERT INTO "files" VALUES(CAST('<folder>/done.h5' AS BLOB),'<done.h5>','+absent',2);
CREATE TABLE replaced_sources (path, key, PRIMARY KEY (path, key)) WITHOUT ROWID;
CREATE TABLE writes (
    path, key, job, number, origin, inputs, outputs, matched, PRIMARY KEY (path, key, job)
) WITHOUT ROWID;
INSERT INTO "writes" VALUES(CAST('<folder>/done.h5' AS BLOB),CAST('rms/rstd' AS BLOB),'99a796b0ad790cbe9d92f894',2,'+absent','<x.npy> <in.npz>',2,1);
INSERT INTO "writes" VALUES(CAST('<folder>/done.h5' AS BLOB),CAST('rms/y' AS BLOB),'99a796b0ad790cbe9d92f894',2,'+absent','<x.npy> <in.npz>',2,1);
INSERT INTO "writes" VALUES(CAST('<folder>/done.npy' AS BLOB),CAST('' AS BLOB),'f867890b09ab16101e19f9ff',1,'<done.npy>','<x.npy>',1,1);
CREATE INDEX keyed_writes ON writes (path, number) WHERE key != x'';
COMMIT;
