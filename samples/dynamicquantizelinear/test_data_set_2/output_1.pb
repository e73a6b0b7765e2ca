By_scaleJ
‘§;